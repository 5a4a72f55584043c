"""The addresses on which this process listens while it trains."""

import psutil

from pulse_train.engine.engine import Engine


def listening():
    sockets = psutil.Process().net_connections("tcp")
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def before_each_step(action):
    step = Engine.accumulate

    def watched(*arguments, **options):
        action()
        return step(*arguments, **options)

    Engine.accumulate = watched
