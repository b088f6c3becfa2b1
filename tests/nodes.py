"""Two nodes on one machine: network namespaces joined by a veth pair. Needs root."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path


class Nodes:
    def __init__(self, folder):
        self.names = [f"hv{os.getpid()}{letter}" for letter in "ab"]
        # Each node has a private, empty disk here.
        self.local_disk = folder / "local"
        self.disks = [folder / f"disk-{letter}" for letter in "ab"]
        for made in (self.local_disk, *self.disks):
            made.mkdir()
        self._agent = folder / "enter-node"
        self._agent.write_text(
            "#!/bin/sh\n"
            "node=$1; shift\n"
            '[ "${node##*[0-9]}" = a ] || bare="env -i PATH=$PATH HOME=$HOME"\n'  # as ssh would
            'exec $bare ip netns exec "$node" unshare --uts sh -c '
            f'"hostname $node; mount --bind {folder}/disk-${{node##*[0-9]}} '
            f'{self.local_disk}; $*"\n'
        )
        self._agent.chmod(0o755)

    def launch(self, ranks=(1, 1)):
        """The start of a command line that runs on both nodes."""
        hosts = [f"{name} slots={count}\n" for name, count in zip(self.names, ranks, strict=True)]
        hostfile = self._agent.with_name("hosts")
        hostfile.write_text("".join(hosts))
        flags = f"--mca plm_rsh_agent {self._agent} --mca btl_tcp_if_include veth"
        flags += f" --mca oob_tcp_if_include veth --hostfile {hostfile} -np {sum(ranks)}"
        return [self._agent, self.names[0], f"hvdac launch {flags}"]

    def lose_the_second(self):
        """Ends all that runs there, and leaves nothing for the launcher to enter."""
        name = self.names[1]
        running = subprocess.check_output(["ip", "netns", "pids", name], timeout=60).split()
        # A link's ends vanish together. This one is kept, so that the first node keeps its own.
        _call(f"ip -n {name} link set dev veth down")
        _call(f"ip -n {name} link set dev veth name spare")
        _call(f"ip -n {name} link set dev spare netns {self.names[0]}")
        _call(f"ip -n {self.names[0]} link set dev spare up")
        _call(f"ip netns delete {name}")
        for pid in running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    def cap(self, rate):
        for name in self.names:
            limit = f"root tbf rate {rate} burst 1mb latency 100ms"
            _call(f"tc -n {name} qdisc replace dev veth {limit}")


def _call(command):
    subprocess.run(command.split(), check=True, timeout=60)


@contextlib.contextmanager
def two_nodes(folder):
    nodes = Nodes(Path(folder))
    first, second = nodes.names
    try:
        for name in nodes.names:
            _call(f"ip netns add {name}")
            Path(f"/etc/netns/{name}").mkdir(parents=True)
            hosts = f"127.0.0.1 localhost\n10.213.0.1 {first}\n10.213.0.2 {second}\n"
            Path(f"/etc/netns/{name}/hosts").write_text(hosts)
        _call(f"ip link add name veth netns {first} type veth peer name veth netns {second}")
        for number, name in enumerate(nodes.names, 1):
            _call(f"ip -n {name} address add 10.213.0.{number}/24 dev veth")
            for device in ("veth", "lo"):
                _call(f"ip -n {name} link set dev {device} up")
        yield nodes
    finally:
        for name in nodes.names:
            subprocess.run(["ip", "netns", "delete", name], check=False, timeout=60)
            shutil.rmtree(f"/etc/netns/{name}", ignore_errors=True)
