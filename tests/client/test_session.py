from types import SimpleNamespace

import gpuledger
from gpuledger.api.errors import DaemonUnavailable
from gpuledger.client import Client, reminders, session
from gpuledger.client.runner import Driver
from gpuledger.client.socket_lock import SocketLock
from gpuledger.units import GIB
from tests.harness import until


def test_an_engine_that_survives_its_drain_registers_again_after_a_lost_reply(node, monkeypatch):
    def fields(status):
        return {"name": "chat", "gpus": [status["gpus"][0]["uuid"]], "bytes": GIB}

    def lose_the_reply(*args, release=Client.release, **kwargs):
        release(*args, **kwargs)
        raise DaemonUnavailable("the reply was lost")

    def has_another_lease():
        driver.run(chat.poll())
        return chat.lease and chat.lease["id"] != first_id

    monkeypatch.setattr(session, "_SHUTDOWN_SECONDS", 0)
    driver, warnings = Driver(None, 10), []
    owner = SimpleNamespace(request=fields, adoption=fields, warn=warnings.append)
    chat = session.Session(owner, driver.waiter(lambda: False, print), SocketLock(driver.client))
    driver.run(chat.acquire())
    chat.begin()
    first_id = driver.run(chat.ready(None, {}, 10))["id"]

    monkeypatch.setattr(Client, "release", lose_the_reply)
    driver.run(chat.stop())
    driver.run(chat.poll())
    assert not warnings
    until(has_another_lease)


def test_a_program_that_forgets_to_say_ready_is_told_who_waits(node, monkeypatch, caplog):
    monkeypatch.setattr(reminders, "_LONG_TURN_SECONDS", 0)
    monkeypatch.setattr(reminders, "_QUEUE_POLL_SECONDS", 0)
    with gpuledger.lease(name="forgetful", memory="1GiB"):
        until(lambda: node.lease("forgetful")["turn_seconds"] > 0.6)
        assert not caplog.text, "the control: nobody waits"
        node.client.create("patient", node.gpus, bytes=GIB)
        until(lambda: "and patient waits for it. Call ready()" in caplog.text)
