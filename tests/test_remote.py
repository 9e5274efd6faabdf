"""Tuning through a real RPC tracker and real servers, all on 127.0.0.1."""

import os
import signal
import socket
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import fake_gpu
import psutil
import pytest
from fake_gpu import TOO_LARGE, WORKLOAD, trials_in
from support import H100, started, wait_until
from tvm import rpc

import tirsched
from tirsched import tir_kernels
from tirsched._cli import _parser
from tirsched._logs.folder import FAILED_SECONDS, RECORDS, read_manifest
from tirsched._logs.reader import read_records
from tirsched._plan import plan
from tirsched.schedules.core.choice import no_logs
from tirsched.schedules.core.targets import with_sms


class Farm(ExitStack):
    def __init__(self):
        from tvm.rpc.tracker import Tracker

        super().__init__()
        self.tracker = Tracker("127.0.0.1", 19190, 19290, silent=True)
        self.callback(self.tracker.terminate)
        self.address = f"127.0.0.1:{self.tracker.port}"

    def fake(self, *options):
        return self.enter_context(
            started(fake_gpu.__file__, "serve", self.address, "tirsched", *options)
        )

    def wait_for_free(self, count):
        def free():
            queues = rpc.connect_tracker("127.0.0.1", self.tracker.port).summary()["queue_info"]
            return queues.get("tirsched", {}).get("free")

        wait_until(lambda: free() == count)

    def tune(self, logs, trials, workload=WORKLOAD):
        return tirsched.tune(workload, logs, trials=trials, tracker=self.address)


@pytest.fixture
def farm():
    pytest.importorskip("tornado", reason="TVM's tracker needs tornado")
    with Farm() as running:
        yield running


def tune_and_kill(farm, logs, trials, server, when):
    with ThreadPoolExecutor() as threads, pytest.warns(UserWarning, match="lost a server, 1 left"):
        run = threads.submit(farm.tune, logs, trials)
        wait_until(lambda: when() or run.done())
        os.killpg(server.pid, signal.SIGKILL)
        best = run.result()[WORKLOAD]
    records = read_records(logs)
    assert len({r.config for r in records if r.seconds < FAILED_SECONDS}) == len(records) == trials
    assert best == min(record.seconds for record in records) * 1e6


@pytest.mark.slow
def test_a_killed_server_costs_no_trial(farm, tmp_path):
    doomed, lasting = farm.fake(tmp_path / "doomed", 1), farm.fake(tmp_path / "lasting")
    farm.wait_for_free(2)
    listening = [c for c in psutil.Process(lasting.pid).net_connections() if c.status == "LISTEN"]
    assert [connection.laddr.ip for connection in listening] == ["127.0.0.1"]
    tune_and_kill(farm, tmp_path, 4, doomed, lambda: trials_in(tmp_path / "doomed"))
    assert trials_in(tmp_path / "lasting") == 4
    assert read_manifest(tmp_path)["runs"][0]["gpu"] == "Fake H100"

    farm.wait_for_free(1)
    with pytest.raises(RuntimeError, match="out of memory"):
        farm.tune(tmp_path, 1, TOO_LARGE)
    assert len(read_records(tmp_path)) == 4


@pytest.mark.slow
def test_a_server_outlives_its_tuner_and_the_last_one_ends_the_run(farm, tmp_path):
    journal, server = tmp_path / "journal", farm.fake(tmp_path / "journal", 2)
    farm.wait_for_free(1)
    options = "--logs", tmp_path, "--trials", 3, "--tracker", farm.address
    with started("-m", "tirsched", "tune", WORKLOAD, *options) as tuner:
        wait_until(lambda: trials_in(journal) == 2 and trials_in(tmp_path / RECORDS) == 1)
        os.killpg(tuner.pid, signal.SIGINT)
        assert tuner.wait(20) == 130
    journal.unlink()
    farm.wait_for_free(1)
    with ThreadPoolExecutor() as threads, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run = threads.submit(farm.tune, tmp_path, 3)
        wait_until(lambda: trials_in(journal) == 2 or run.done())
        os.killpg(server.pid, signal.SIGKILL)
        with pytest.raises(RuntimeError, match="every server is lost"):
            run.result()
    assert len(read_records(tmp_path)) == 2


@pytest.mark.slow
def test_servers_that_cannot_be_compared_are_refused(farm, tmp_path):
    with pytest.raises(RuntimeError, match="no server is free under 'tirsched'"):
        farm.tune(tmp_path, 1)
    farm.fake(), farm.fake("", 0, "Fake H200")
    farm.wait_for_free(2)
    with pytest.raises(RuntimeError, match=r"one GPU model.*H100.*H200"):
        farm.tune(tmp_path, 1)
    assert not list(tmp_path.iterdir())


def test_a_bad_tracker_is_named_at_once(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        for options, message in (
            ({"tracker": "127.0.0.1"}, "tracker must be HOST:PORT"),
            ({"tracker": address, "key": "two words"}, "key must be one word"),
            ({"tracker": address}, "nothing answers"),
        ):
            with pytest.raises((ValueError, OSError), match=message):
                tirsched.tune(WORKLOAD, tmp_path, **options)


def test_a_server_binds_to_loopback_unless_told_otherwise():
    assert _parser().parse_args(["serve", "--tracker", "127.0.0.1:9190"]).host == "127.0.0.1"


def test_kernels_are_built_for_the_sms_of_the_servers():
    chosen = plan(tir_kernels.gemm(m=8192, n=8192, k=64), with_sms(H100, 114), no_logs)
    assert chosen.choices[0].branch.case.gpu.sms == 114


@pytest.mark.gpu
def test_two_real_servers_check_and_time(farm, tmp_path):
    command = "-m", "tirsched", "serve", "--tracker", farm.address, "--port", 19091
    doomed, _ = (farm.enter_context(started(*command)) for _ in range(2))
    farm.wait_for_free(2)
    tune_and_kill(farm, tmp_path, 12, doomed, lambda: trials_in(tmp_path / RECORDS))
