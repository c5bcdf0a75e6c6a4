"""Hosts that are namespaces of this machine, on a network of their own, which reach each other by a real ssh.

Each has its own name, processes, boot id, /dev/shm, temporary folder and cache. They share all other files.
"""

import os
import shlex
import shutil
import signal
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.commands import HANG_S, need
from tests.support.jobs import kill, wait_until

_SSHD = "/usr/sbin/sshd"
_BOOT = """
hostname {name}
for folder in /run /dev/shm {folder}/local; do mount -t tmpfs tmpfs $folder; done
mkdir /run/sshd {folder}/local/tmp {folder}/local/cache
ln -s {kernels} {folder}/local/cache/kernels
echo {boot_id} >/run/boot_id
mount --bind /run/boot_id /proc/sys/kernel/random/boot_id
mount --bind {folder}/etc-hosts /etc/hosts
mount --bind {folder}/ssh_config /etc/ssh/ssh_config
ip link set lo up
echo booted
read plugged_in
ip addr add {address}/24 dev eth0
ip link set eth0 up
{sshd} -f {folder}/sshd_config
echo up
read shut_down
"""


class Network:
    def __init__(self, folder, switch, cleanup):
        self._folder, self._switch, self._cleanup, self._inits = folder, switch, cleanup, {}

    def boot(self, name, address):
        kernels = Path(os.environ["KILONET_CACHE"], "kernels")
        values = {"name": name, "address": address, "folder": self._folder, "kernels": kernels}
        script = _BOOT.format(sshd=_SSHD, boot_id=uuid.uuid4(), **{k: shlex.quote(str(v)) for k, v in values.items()})
        unshare = "unshare", "--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"
        host = self._cleanup.enter_context(_shell(*unshare, "bash", "-ec", script))
        assert host.stdout.readline() == "booted\n"
        self._inits[name] = init = int(Path(f"/proc/{host.pid}/task/{host.pid}/children").read_text())
        self.ip("link", "add", "name", f"to-{name}", "type", "veth", "peer", "name", "eth0", "netns", init)
        self.ip("link", "set", f"to-{name}", "master", "switch", "up")
        print(file=host.stdin, flush=True)
        assert host.stdout.readline() == "up\n"

    def on(self, name, arguments):
        """The command line that runs those arguments there."""
        local = f"TMPDIR={self._folder}/local/tmp", f"KILONET_CACHE={self._folder}/local/cache"
        return ["nsenter", "--all", f"--target={self._inits[name]}", f"--wd={self._folder}", "env", *local, *arguments]

    def ranks_on(self, name):
        namespace, found = Path(f"/proc/{self._inits[name]}/ns/pid").readlink(), []
        for process in Path("/proc").glob("[0-9]*"):
            try:
                words = (process / "cmdline").read_bytes().split(b"\0")
                if (process / "ns/pid").readlink() == namespace and words[2:4] == [b"-m", b"kilonet_workers"]:
                    found.append(int(process.name))
            except OSError:
                continue
        return found

    def files_on(self, name, folder):
        return Path(f"/proc/{self._inits[name]}/root{self._folder}/local/{folder}")

    def kill(self, name):
        """Every process there ends at once."""
        kill(self._inits[name], signal.SIGKILL)
        wait_until(lambda: not Path(f"/proc/{self._inits[name]}/ns/pid").exists())

    def cut_off(self, name):
        """Its processes go on, and can still reach the shared files, but no packet passes."""
        self.ip("link", "set", f"to-{name}", "nomaster")

    def ip(self, *arguments):
        command = ["nsenter", "--net", f"--target={self._switch}", "ip", *map(str, arguments)]
        subprocess.run(command, check=True, timeout=HANG_S)


def _shell(*command):
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@contextmanager
def network(folder, names):
    need(os.geteuid() == 0 and Path(_SSHD).exists() and shutil.which("ip"), "root, OpenSSH's server and iproute2")
    (folder / "local").mkdir(parents=True)
    addresses = {name: f"192.0.2.{number}" for number, name in enumerate(names, start=1)}
    (folder / "etc-hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in addresses.items()))
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    (folder / "known_hosts").write_text(f"* {(folder / 'key.pub').read_text()}")
    (folder / "ssh_config").write_text(f"IdentityFile {folder}/key\nUserKnownHostsFile {folder}/known_hosts\n")
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\nStrictModes no\nPasswordAuthentication no\n"
        f"SetEnv TMPDIR={folder}/local/tmp\n"
    )
    with ExitStack() as cleanup:
        make_switch = "ip link add name switch type bridge; ip link set switch up; echo up; read shut_down"
        switch = cleanup.enter_context(_shell("unshare", "--net", "sh", "-ec", make_switch))
        assert switch.stdout.readline() == "up\n"
        hosts = Network(folder, switch.pid, cleanup)
        for name, address in addresses.items():
            hosts.boot(name, address)
        yield hosts
