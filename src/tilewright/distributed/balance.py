"""Which ranks hold which experts, and which of them takes each row."""

import numpy as np

Holdings = np.ndarray
"""[ranks, slots] of experts' numbers. No rank holds one twice."""


def slot_count(experts: int, ranks: int) -> int:
    """An eighth more than a rank's share, and at least one more, for copies of busy experts."""
    share = -(-experts // ranks)
    return min(share + max(share // 8, 1), experts)


def place(loads: np.ndarray, ranks: int) -> Holdings:
    """Spare slots go to the busiest copies. Then, heaviest first, each goes to the idlest ranks."""
    slots, copies = slot_count(len(loads), ranks), np.ones(len(loads), int)
    loads = loads + 1e-6
    for _ in range(slots * ranks - len(loads)):
        copies[np.argmax(np.where(copies < ranks, loads / copies, -1))] += 1
    held: list[list[int]] = [[] for _ in range(ranks)]
    totals = np.zeros(ranks)
    # Those with several copies go first, while enough ranks have room.
    for expert in np.lexsort((-loads / copies, copies == 1)).tolist():
        free = [slots - len(each) for each in held]
        order = sorted(
            range(ranks), key=lambda r: (-free[r] if copies[expert] > 1 else 0, totals[r])
        )
        for rank in [rank for rank in order if free[rank]][: copies[expert]]:
            held[rank].append(expert)
            totals[rank] += loads[expert] / copies[expert]
    return np.sort(held)


def deal(loads: np.ndarray, holdings: Holdings) -> np.ndarray:
    """[experts, ranks]: how many of each expert's rows each rank takes. Copies level the ranks."""
    holds = np.zeros((len(loads), len(holdings)), bool)
    holds[holdings, np.arange(len(holdings))[:, None]] = True
    is_copied = holds.sum(1) > 1
    shares: np.ndarray = holds * (loads * ~is_copied)[:, None]
    totals = shares.sum(0)
    busy = np.flatnonzero(is_copied & (loads > 0))
    # In the second round, each knows what all the others take.
    for expert in np.tile(busy[np.argsort(holds[busy].sum(1), kind="stable")], 2):
        totals -= shares[expert]
        ranks = np.flatnonzero(holds[expert])
        ranks, left = ranks[np.argsort(-totals[ranks], kind="stable")], loads[expert]
        for place, rank in enumerate(ranks):
            level = (totals[ranks[place:]].sum() + left) // (len(ranks) - place)
            shares[expert, rank] = taken = min(max(level - totals[rank], 0), left)
            totals[rank], left = totals[rank] + taken, left - taken
    return shares


def takers(choices: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """For each choice of an expert, the rank that computes it."""
    ranks = np.empty(len(choices), int)
    each = np.tile(np.arange(shares.shape[1]), len(shares))
    ranks[np.argsort(choices, kind="stable")] = each.repeat(shares.ravel())
    return ranks


def imbalance(loads: np.ndarray, holdings: Holdings) -> float:
    """The busiest rank's rows, over the mean."""
    totals = deal(loads, holdings).sum(0)
    return float(totals.max() / totals.mean())
