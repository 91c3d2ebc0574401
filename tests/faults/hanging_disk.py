"""A disk that hangs on demand: a FUSE file system whose server is stopped with SIGSTOP.

The server speaks the kernel's protocol (linux/fuse.h) itself, so it needs no library. It passes one
flat folder through, and lets the kernel cache no name or attribute: even `stat` hangs.
"""

import contextlib
import errno
import os
import signal
import struct
import subprocess
import sys

_REQUEST = struct.Struct("IIQQ16x")  # length, opcode, id, node
_REPLY = struct.Struct("IiQ")  # length, -errno, id
_ROOT = 1
_MAX_WRITE_BYTES = 128 << 10
_SETS_SIZE = 1 << 3
_OPERATIONS = {
    1: "lookup",
    3: "getattr",
    4: "setattr",
    10: "unlink",
    14: "open",
    15: "read",
    16: "write",
    18: "succeed",  # release
    20: "succeed",  # fsync
    25: "succeed",  # flush
    26: "init",
    35: "create",
}
_UNANSWERED = (2, 36, 42)  # forget, interrupt, batch forget


class HangingDisk:
    """Mounted on a host's state folder. What is written to it lands in `backing`."""

    def __init__(self, host):
        self._folder, self.backing = host.state_dir, host.folder / "backing"
        self._folder.mkdir()
        self.backing.mkdir()
        self._server = host.spawn(sys.executable, "-I", __file__, self.backing, self._folder)
        self._server.says("mounted")

    def hang(self):
        self._server.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._server.pid, os.WSTOPPED)

    def resume(self):
        self._server.send_signal(signal.SIGCONT)

    def close(self):
        """The server's death fails every call that still waits for it."""
        self._server.destroy()
        subprocess.run(["umount", "--lazy", "--no-canonicalize", self._folder], check=True)


class _Server:
    """A node's number is that of a descriptor, which stays open for as long as the server runs."""

    def __init__(self, backing):
        os.chdir(backing)
        self._nodes = {}

    def init(self, _node, _body):
        return struct.pack("IIIIHHI40x", 7, 31, 0, 0, 0, 0, _MAX_WRITE_BYTES)

    def lookup(self, _node, body):
        name = body.partition(b"\0")[0]
        inode = os.stat(name).st_ino
        if inode not in self._nodes:
            self._nodes[inode] = os.open(name, os.O_RDWR)
        node = self._nodes[inode]
        return struct.pack("Q32x", node) + _attributes(node)

    def getattr(self, node, _body):
        return bytes(16) + _attributes(node)

    def setattr(self, node, body):
        fields, size = struct.unpack_from("I12xQ", body)
        if fields & _SETS_SIZE:
            os.ftruncate(node, size)
        return self.getattr(node, body)

    def unlink(self, _node, body):
        os.unlink(body.partition(b"\0")[0])
        return b""

    def open(self, _node, _body):
        return bytes(16)

    def create(self, node, body):
        name = body[16:].partition(b"\0")[0]
        os.close(os.open(name, os.O_CREAT, 0o600))
        return self.lookup(node, name) + self.open(node, body)

    def read(self, node, body):
        offset, size = struct.unpack_from("8xQI", body)
        return os.pread(node, size, offset)

    def write(self, node, body):
        (offset,) = struct.unpack_from("8xQ", body)
        return struct.pack("I4x", os.pwrite(node, body[40:], offset))

    def succeed(self, _node, _body):
        return b""


def _attributes(node):
    s = os.stat("." if node == _ROOT else node)
    fields = s.st_ino, s.st_size, s.st_blocks, s.st_mode, s.st_nlink, s.st_uid, s.st_gid
    return struct.pack("QQQ36xIIII12x", *fields)


def _serve(backing, folder):
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
    mount = ["mount", "--internal-only", "--no-mtab", "-t", "fuse", "-o", options, "test", folder]
    subprocess.run(mount, pass_fds=[device], check=True)
    print("mounted", flush=True)
    server = _Server(backing)
    while True:
        request = os.read(device, 2 * _MAX_WRITE_BYTES)
        _, opcode, number, node = _REQUEST.unpack_from(request)
        if opcode in _UNANSWERED:
            continue
        status, reply = -errno.ENOSYS, b""
        if name := _OPERATIONS.get(opcode):
            try:
                status, reply = 0, getattr(server, name)(node, request[_REQUEST.size :])
            except OSError as error:
                status = -error.errno
        with contextlib.suppress(FileNotFoundError):  # the caller has been killed
            os.write(device, _REPLY.pack(_REPLY.size + len(reply), status, number) + reply)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
