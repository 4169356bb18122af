"""`Server`: its child process, its socket and its checkpoints."""

import contextlib
import errno
import pathlib
import shutil
import signal
import socket
import subprocess
import sys
import time
import venv

import jax
import jax.numpy as jnp
import pytest

import treekit as tk
from tests.replay.servers import (
    CODEC,
    TIMEOUT,
    on_new_jax,
    read,
    rows,
    server_python,
    size,
    start_server,
    step,
    write,
)
from tests.support import python_environment, require

require("cramjam")
psutil = require("psutil")
pytestmark = on_new_jax

TABLE = tk.reverb.Table("table", CODEC, 10)
STORED = pathlib.Path(__file__).parent / "checkpoints_0.2.0"


def listening_addresses(port):
    command = ["ss", "--no-header", "--listening", "--tcp", "--numeric", f"sport = :{port}"]
    return [line.split()[3] for line in subprocess.check_output(command, text=True).splitlines()]


def is_gone(process):
    deadline = time.monotonic() + TIMEOUT
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    return True


def test_a_server_is_private_keeps_its_port_and_resumes_from_its_checkpoint(tmp_path):
    folder = tmp_path / "new" / "folder"
    with start_server([TABLE], checkpoints=folder) as server:
        port, client = server.port, tk.reverb.Client(server.address)
        (address,) = listening_addresses(port)
        assert address.endswith(f"%lo:{port}")
        # gRPC alone would share the port between the two.
        with pytest.raises(tk.TreeError, match=f"The port {port} is taken"):
            start_server([TABLE], port=port)
        write(client, [step(3)])
        saved = pathlib.Path(client.checkpoint())
        assert saved.parent == folder
    assert listening_addresses(port) == []
    with pytest.raises(TimeoutError, match="doesn't answer"):
        client.server_info(timeout=0.1)
    with pytest.raises(tk.TreeError, match="is one checkpoint"):
        start_server([TABLE], checkpoints=saved)
    with start_server([TABLE], port=port, checkpoints=folder):
        assert read(client, 1).number.tolist() == [3]


def reach_from_another_namespace():
    """Runs in a network namespace of its own, and joins a second one to it by a veth pair."""

    def run(command, *more):
        return subprocess.run([*command.split(), *more], check=True, capture_output=True).stdout

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; cat"], **pipes) as other:
        other.stdout.readline()
        there = f"nsenter --net --target {other.pid}"
        run("ip link set lo up")
        run(f"ip link add near type veth peer name far netns {other.pid}")
        for side, device, number in [("", "near", 1), (there, "far", 2)]:
            run(f"{side} ip address add 192.0.2.{number}/24 dev {device}")
            run(f"{side} ip link set {device} up")
        for public in (False, True):
            with start_server([TABLE], public=public) as server:
                connect = f"socket.socket().connect_ex(('192.0.2.1', {server.port}))"
                print(int(run(there, sys.executable, "-c", f"import socket; print({connect})")))


def test_only_a_public_server_can_be_reached_from_another_machine():
    server_python()
    unshare = ["unshare", "--user", "--map-root-user", "--net"]
    if subprocess.run([*unshare, "ip", "link", "add", "type", "veth"]).returncode:
        pytest.skip("this machine allows no network namespace with a veth pair")
    code = f"from {__name__} import *; reach_from_another_namespace()"
    printed = subprocess.check_output(
        [*unshare, sys.executable, "-c", code], env=python_environment()
    )
    assert list(map(int, printed.split())) == [errno.ECONNREFUSED, 0]


def test_a_server_that_cannot_be_kept_private_does_not_start(tmp_path):
    """This interpreter's sockets refuse the option, as a sandbox's or an old kernel's do."""
    python = tmp_path / "python"
    python.write_text(
        f"#!{server_python()}\n"
        "import runpy, socket, sys\n"
        "socket.SO_BINDTODEVICE = 9999\n"
        "runpy.run_path(sys.argv[-1], run_name='__main__')\n"
    )
    python.chmod(0o700)
    with pytest.raises(tk.TreeError, match=r"(?s)can't keep the server from.*public=True"):
        tk.reverb.Server([TABLE], python=python)


def test_the_child_outlives_ctrl_c_and_a_fork_but_not_a_killed_parent():
    code = """if True:
        import os, signal, sys, time
        import treekit as tk

        table = tk.reverb.Table("table", tk.Codec(0), 10)
        server = tk.reverb.Server([table], python=sys.argv[1])
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.killpg(0, signal.SIGINT)
        if not os.fork():
            server.stop()
            print(os.getpid(), server.address, flush=True)
        time.sleep(600)
    """
    command = [sys.executable, "-W", "ignore", "-c", code, server_python()]
    options = {"env": python_environment(), "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, text=True, **options) as parent:
        try:
            fork, address = parent.stdout.readline().split()
            children = {str(c.pid): c for c in psutil.Process(parent.pid).children()}
            fork = children.pop(fork)
            assert size(tk.reverb.Client(address)) == 0
        finally:
            parent.send_signal(signal.SIGKILL)
    try:
        assert [is_gone(child) for child in children.values()] == [True]
    finally:
        fork.kill()


def stored_tables(**changes):
    """Like those of the stored checkpoint, which treekit 0.2.0 and reverb's own writer made."""
    codec = tk.Codec({"half": jnp.zeros(2, jnp.bfloat16), "key": jax.random.key(0), "number": 0})
    replay = {"codec": codec, "max_size": 100, "sampler": "prioritized"} | changes
    return codec, [
        tk.reverb.Table("replay", **replay),
        tk.reverb.Table("sequences", codec, 100, "fifo", length=4),
        tk.reverb.Table("episodes", codec, 100, "fifo", length="episode"),
    ]


def test_a_checkpoint_of_0_2_0_opens(tmp_path):
    codec, tables = stored_tables()
    with start_server(tables, checkpoints=shutil.copytree(STORED, tmp_path / "copy")) as server:
        client = tk.reverb.Client(server.address)
        replay = read(client, 50, codec, "replay")
        assert set(replay["number"]) == {0, 1, 2}
        assert replay["half"][:, 0].tolist() == replay["number"].tolist()
        assert jax.random.key_data(replay["key"])[:, 1].tolist() == replay["number"].tolist()
        sequences = read(client, 2, codec, "sequences")["number"]
        assert sequences.tolist() == [[0, 1, 2, 3], [2, 3, 4, 5]]
        assert rows(read(client, 2, codec, "episodes")["number"]) == [list(range(300)), [0]]


def test_a_checkpoint_of_other_tables_is_refused(tmp_path):
    replay, _, episodes = stored_tables(max_size=1000)[1]
    sequences = tk.reverb.Table("sequences", CODEC, 100, "fifo", length=4)
    folder = shutil.copytree(STORED, tmp_path / "copy")
    with pytest.raises(tk.TreeError, match="z: the codec has this leaf") as caught:
        start_server([replay, sequences, episodes], checkpoints=folder)
    caught.match("The checkpoint has max_size=100, sampler='prioritized'")


def test_a_wrong_interpreter_is_named_with_the_install(tmp_path):
    venv.create(tmp_path / "bare")
    for python, cause in [
        (tmp_path / "absent", "can't be run: No such file"),
        (tmp_path, "can't be run: Permission denied"),
        (tmp_path / "bare/bin/python", "can't import dm-reverb: .*No module named 'reverb'"),
        (shutil.which("false"), "ended before it served"),
    ]:
        with pytest.raises(tk.TreeError, match=f"(?s){python} {cause}.*pip install dm-reverb"):
            tk.reverb.Server([TABLE], python=python)


def test_a_taken_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(tk.TreeError, match=f"The port {port} is taken"):
            start_server([TABLE], port=port)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tables": []}, r"tables is \[\]"),
        ({"tables": TABLE}, "Pass a list"),
        ({"tables": [TABLE, TABLE]}, "Two tables are named 'table'"),
        ({"port": 70000}, "at most 65,535"),
        ({"public": "no"}, "public is 'no'"),
        ({"checkpoints": __file__}, "can't be made"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tk.TreeError, match=message):
        tk.reverb.Server(**{"tables": [TABLE]} | arguments)
