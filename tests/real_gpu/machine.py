"""The real card, and the processes that one test starts on it."""

import json
import os
import re
import sys
from pathlib import Path

from gpuledger.client import Client
from gpuledger.gpus.backend import Call
from gpuledger.sim.node import engine_environ, install_engine
from gpuledger.units import STILL_BYTES
from tests.harness import Child, Host, until

ROOT = Path(__file__).parents[2]
GPULEDGER = (sys.executable, "-m", "gpuledger")


class Tenant(Child):
    """Drives tests/real_gpu/tenant.py."""

    _asked = 0

    def tell(self, *call):
        self._asked += 1
        self.stdin.write(f"{json.dumps(call)}\n".encode())
        self.stdin.flush()

    def answers(self):
        """All its answers, once it has caught up."""
        assert self.poll() is None, self.output
        found = re.findall(r"^answer: (.*)\n", self.output, re.MULTILINE)
        return found if len(found) == self._asked else None

    def ask(self, *call):
        self.tell(*call)
        return json.loads(until(self.answers)[-1])


class Machine(Host):
    """A host whose card is real. Its daemon is private, and its `vllm` allocates through torch."""

    def __init__(self, folder, nvml, gpu):
        self.folder, self.card, self._nvml = Path(folder), gpu, nvml
        self.socket = str(self.folder / "socket")
        self.client = Client(self.socket)
        self.daemon, self._children = None, []
        self._before_bytes = self.used_bytes()
        install_engine(self.folder, "gpuledger.sim.torch_engine")
        inherited = ("GPULEDGER_", "NOTIFY_SOCKET", "PYTORCH_")
        environ = {name: v for name, v in os.environ.items() if not name.startswith(inherited)}
        path = os.pathsep.join(filter(None, [str(ROOT), environ.get("PYTHONPATH")]))
        self.environ = engine_environ(self.folder, environ) | {
            "GPULEDGER_SOCKET": self.socket,
            "CUDA_VISIBLE_DEVICES": gpu.uuid,
            "PYTHONPATH": path,
        }

    def used_bytes(self):
        return self._nvml.used_bytes(self.card.uuid)

    def sizes(self):
        """Bytes by PID, from all three lists. None if one of them cannot be read."""
        calls = Call.MPS, Call.GRAPHICS, Call.COMPUTE
        lists = [self._nvml.processes(self.card.uuid, call) for call in calls]
        return None if None in lists else {pid: n for sizes in lists for pid, n in sizes.items()}

    def tenant(self):
        """It has imported torch, and has no context yet."""
        tenant = self.spawn(sys.executable, "-m", "tests.real_gpu.tenant", kind=Tenant)
        tenant.versions = tenant.ask("versions")
        return tenant

    def serve(self, *flags):
        common = "--state-dir", self.folder / "state", "--listen", "off", "--log-format", "json"
        self.daemon = self.spawn(*GPULEDGER, "serve", *common, *flags).says('"event": "serving"')

    def stop_serving(self):
        if self.daemon:
            self.daemon.destroy()
        self.daemon = None

    def close(self):
        super().close()
        # Memory outlives its process, and would look like a neighbour's to the next test.
        until(lambda: self.used_bytes() <= self._before_bytes + STILL_BYTES)
