import getpass
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from dds_pipelines_tests.live import eventually, free_port


def new_key(path, kind="ed25519", passphrase=""):
    """Returns the public key."""
    subprocess.run(["ssh-keygen", "-qt", kind, "-N", passphrase, "-f", path], check=True)
    return Path(f"{path}.pub").read_text().strip()


class Sshd:
    """OpenSSH on a local port. It knows one login key, and serves nothing but SFTP."""

    def __init__(self, root):
        self.root, self.port, self.folder = root, free_port(), root / "inbox"
        self.folder.mkdir(parents=True)
        self.host_keys = {kind: new_key(root / kind, kind) for kind in ("ed25519", "ecdsa")}
        new_key(root / "login")
        (root / "config").write_text(f"""
            ListenAddress 127.0.0.1:{self.port}
            HostKey {root}/ed25519
            HostKey {root}/ecdsa
            AuthorizedKeysFile {root}/login.pub
            PasswordAuthentication no
            KbdInteractiveAuthentication no
            StrictModes no
            PidFile none
            DisableForwarding yes
            Subsystem sftp internal-sftp
            ForceCommand internal-sftp""")

    def send_to(self, port=None, **fields):
        url = f"sftp://{getpass.getuser()}@127.0.0.1:{port or self.port}{self.folder}"
        keys = {"host_key": self.host_keys["ed25519"], "private_key_file": f"{self.root}/login"}
        return {"url": url} | keys | fields

    def files(self):
        found = (path for path in self.folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in found}

    def is_up(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


@pytest.fixture
def sshd(tmp_path):
    program = shutil.which("sshd", path=os.environ["PATH"] + ":/usr/sbin")
    assert program, "these tests need OpenSSH's server (Debian: openssh-server)"
    if os.geteuid() == 0:
        # Started by root, it insists on the empty folder that its service would create.
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
    server = Sshd(tmp_path / "sshd")
    line = [program, "-D", "-f", server.root / "config", "-E", server.root / "log"]
    with subprocess.Popen(line) as process:
        try:
            eventually(server.is_up, 20)
            yield server
        finally:
            process.terminate()
