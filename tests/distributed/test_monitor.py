"""Rank 0 logs the norms of whole layers."""

from tests.support.cases import CASES

from .layouts import every_layout, two_nets
from .ranks import on_ranks
from .twins import STOCK, compare_logs, make


@every_layout
@on_ranks()
def test_the_log_matches_one_process(layout):
    for case in (*CASES.values(), STOCK):
        net, twin_net = two_nets()
        model, share, _ = layout(net)
        compare_logs(make(case, model), model, share, make(case, twin_net), twin_net)
