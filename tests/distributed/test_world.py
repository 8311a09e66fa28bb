from pathlib import Path
from unittest.mock import Mock, call

import pytest
import torch.distributed as dist
from ranks import run_ranks

from tilewright.distributed.world import World
from tilewright.errors import RankError


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MASTER_ADDR": "first.invalid", "LOCAL_WORLD_SIZE": "2"}, call(hostname="127.0.0.1")),
        ({}, call(hostname="127.0.0.1")),
        ({"MASTER_ADDR": "localhost"}, call(hostname="127.0.0.1")),
        ({"MASTER_ADDR": "first.invalid", "LOCAL_WORLD_SIZE": "1"}, call(interface="fast0")),
        ({"MASTER_ADDR": "first.invalid"}, call(interface="fast0")),
    ],
)
def test_only_ranks_that_are_known_to_share_a_host_keep_to_loopback(
    monkeypatch, variables, expected
):
    monkeypatch.setattr(dist, "rendezvous", lambda *_: iter([(dist.HashStore(), 0, 2)]))
    monkeypatch.setattr(dist, "ProcessGroupGloo", gloo := Mock())
    monkeypatch.setattr(World, "_meet", lambda *_: "session")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "fast0")
    World({"WORLD_SIZE": "2"} | variables).group([0, 1], seconds=1)
    assert gloo.create_device.mock_calls == [expected]


def test_a_missing_address_is_named(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(RankError, match=r"MASTER_ADDR.*use torchrun"):
        World({"WORLD_SIZE": "2"})


def test_a_rank_exits_though_gloo_has_not_let_go_of_its_last_tensor():
    run_ranks(2, Path(__file__).with_name("exiting_ranks.py"))
