import contextlib
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpuledger.units import GIB
from tests.daemon.holders import holder
from tests.harness import free_port, until

SECRET = "T000/hunter2"


@contextlib.contextmanager
def receiver(*statuses):
    """Answers with these statuses in turn, and then with the last. None never answers."""
    posts, answers, done = queue.Queue(), list(statuses), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            status = answers.pop(0) if answers[1:] else answers[0]
            if status is None:
                done.wait()
            else:
                self.send_response(status)
                self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{SECRET}", posts
        finally:
            done.set()
            server.shutdown()


def crash(host, name):
    lease = host.client.create(name, host.gpus, bytes=GIB)
    host.client.get(lease["id"], wait_seconds=30)
    host.client.report_exit(lease["id"], outcome="failed", status=1)
    host.client.release(lease["id"])


def test_a_warning_is_posted_until_it_is_accepted_and_mentions_nobody(make_host):
    host = make_host()
    with receiver(500, 200) as (url, posts):
        host.serve("--webhook", url, env={"NODE_NAME": "<!channel>"})
        crash(host, "@here")
        first, second = posts.get(timeout=60), posts.get(timeout=60)
        crash(host, "next")
        assert posts.get(timeout=60)["finding"]["lease"] == "next"
    assert first == second
    assert (first["node"], first["finding"]["code"]) == ("<!channel>", "engine_failed")
    assert "failed with status 1" in first["text"]
    assert not any(word in first["text"] for word in ("<!channel>", "@here"))


def test_a_finding_below_a_warning_is_not_posted(make_host):
    host = make_host()
    with receiver(200) as (url, posts):
        host.serve("--webhook", url)
        engine = holder(host).ask("a", host.gpus, bytes=20 * GIB).granted()
        outsider = host.outsider("200MiB")
        engine.call("ready")
        outsider.destroy()  # or the next lease would count it as a member
        assert [finding["severity"] for finding in host.client.status()["findings"]] == ["info"]
        crash(host, "b")
        assert posts.get(timeout=60)["finding"]["code"] == "engine_failed"


@pytest.mark.parametrize("status", [None, 500, "down"])
def test_a_receiver_that_hangs_or_fails_holds_up_no_hand_over(make_host, status):
    host = make_host()
    with receiver(status) as (url, posts):
        host.serve("--webhook", f"http://127.0.0.1:{free_port()}" if status == "down" else url)
        crash(host, "crasher")
        assert status == "down" or posts.get(timeout=60)
        first, second = (host.client.create(name, host.gpus, bytes=GIB) for name in "ab")
        host.client.get(first["id"], wait_seconds=30)
        assert host.client.ready(first["id"])["verdict"] == "clean"
        assert host.client.get(second["id"], wait_seconds=30)["state"] == "starting"
        assert not host.logged("webhook_failed")  # it is still being tried
        host.daemon.terminate()
        assert host.daemon.wait() == 0


def test_a_rejected_post_is_logged_without_the_secret_and_is_not_retried(make_host):
    host = make_host()
    with receiver(404) as (url, posts):
        host.serve(env={"GPULEDGER_WEBHOOK": url})
        crash(host, "a")
        [line] = until(lambda: host.logged("webhook_failed"))
    assert (line["why"], line["host"], posts.qsize()) == ("HTTP 404", "127.0.0.1", 1)
    assert "hunter2" not in host.daemon.output


@pytest.mark.parametrize("url", [f"chat.invalid/{SECRET}", f"http://x:port/{SECRET}"])
def test_a_bad_url_gets_one_line_that_does_not_repeat_it(make_host, url):
    result = make_host().cli("serve", "--webhook", url)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "https://" in result.stderr
    assert "hunter2" not in result.stderr
