"""What int8 is calibrated on, for models that cannot write a text of their own from nothing.

Lengths, genres and scripts are mixed on purpose, so that no channel looks idle by accident.
"""

SAMPLE_TEXTS = (
    "The ferry left an hour late because of fog, and by the time we reached the island the only "
    "shop had closed. A neighbour lent us bread, two eggs and a torch. It rained all night.",
    "how long to boil an egg",
    "Enzymes lower the activation energy of a reaction without being consumed by it. Their rate "
    "rises with temperature until the protein unfolds, which in humans happens near 45 degrees.",
    "Terrible battery, lovely screen. Sent it back a week ago and I'm still waiting for my $249!",
    "translate English to German: The children are playing in the garden behind the old school.",
    "The tenant shall give thirty (30) days' written notice. Any deposit not returned by 1 March "
    "2019 bears interest at 4.5% per annum, pursuant to Section 12(b) of this Agreement.",
    "def merge(left, right):\n    result = []\n    while left and right:\n"
    "        result.append(min(left, right).pop(0))\n    return result + left + right",
    "Who won the match on Sunday, and why was the second goal ruled out?",
    "Shares in the region's largest lender fell sharply on Tuesday after the central bank raised "
    "rates for the third time this year. Analysts had expected no change. The finance minister, "
    "speaking in parliament, said that inflation would ease by spring, but unions called for a "
    "national strike over wages, rents and the price of fuel.",
    "Le train pour Lyon est annulé. Les voyageurs peuvent échanger leur billet au guichet.",
    "Thanks!",
    "summarize: The river marked the empire's northern border for three centuries. Towns grew up "
    "around its forts, traded wine for amber, and outlived the armies that had founded them.",
    "Es hat geschneit, deshalb bleibt die Schule heute geschlossen. Mañana abrirá de nuevo.",
    "SELECT name, COUNT(*) FROM orders WHERE total > 100 GROUP BY name; // see /docs/v2?id=7",
    "今天天气很好，我们下午去公园散步。明日は雨が降るそうです。",
    "Завтра утром мы поедем на вокзал. الطقس جميل اليوم في المدينة. आज बाज़ार बंद है।",
)

INDENTED = (
    "   2. Payment. The buyer shall pay all sums\n      within ten days of",
    "def load(path):\n    with open(path) as file:\n        for",
)
"""Openings for decoders. GPT-2 seldom indents by itself, and loses the most on runs of spaces."""

_WORDS = " ".join(SAMPLE_TEXTS).split()
FRAGMENTS = tuple(
    " ".join(_WORDS[start : start + 3 + start % 4]) + "." * (start % 2)
    for start in range(0, len(_WORDS), 7)
)
"""Short texts lose the most to rounding, and their special tokens are rare in long ones."""
