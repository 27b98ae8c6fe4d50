"""Connections on loopback that a test can cut or hold."""

import contextlib
import socket
import threading
from urllib.parse import urlsplit


def listener():
    return socket.create_server(("127.0.0.1", 0))


def address(server):
    return "{}:{}".format(*server.getsockname())


def connect(to):
    return socket.create_connection((to.split(":")[0], int(to.split(":")[1])), timeout=60)


class Cable:
    """Passes connections on to an address, until it is cut. Then nothing passes, and nothing is closed."""

    def __init__(self, to):
        self.server, self.is_cut, self.ends = listener(), False, []
        self.address = address(self.server)
        threading.Thread(target=self.serve, args=[to], daemon=True).start()

    def serve(self, to):
        while True:
            near = self.server.accept()[0]
            try:
                far = connect(to)
                far.settimeout(None)
            except OSError:
                near.close()
                continue
            self.ends += [near, far]
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for way in [(near, far, False), (far, near, True)]:
                threading.Thread(target=self.carry, args=way, daemon=True).start()

    def carry(self, source, sink, is_answer):
        try:
            while (data := source.recv(1 << 16)) and not self.is_cut:
                if is_answer:
                    self.admit(len(data))
                else:
                    self.admit_request(data)
                sink.sendall(data)
            ending = [(sink, socket.SHUT_WR)]
        except OSError:
            # One end is gone, and the other must learn of it even while it is sending.
            ending = [(source, socket.SHUT_RDWR), (sink, socket.SHUT_RDWR)]
        for end, how in [] if self.is_cut else ending:
            with contextlib.suppress(OSError):
                end.shutdown(how)
            if how == socket.SHUT_RDWR:
                end.close()

    def admit(self, size):
        """Returns when this many bytes may pass to the client."""

    def admit_request(self, data):
        """Returns when these bytes may pass to the server."""


class Detour(Cable):
    """Takes the place of a job's database in its `url`. Leaving a `with` block closes every connection."""

    def __init__(self, job):
        self.job, self.url = job, job.source["url"]
        self.is_holding, self.is_open = threading.Event(), threading.Event()
        database = urlsplit(self.url).netloc.rpartition("@")[2]
        super().__init__(database)
        job.source["url"] = self.url.replace(database, self.address)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.job.source["url"] = self.url
        self.is_open.set()
        for end in self.ends:
            with end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Gate(Detour):
    """Holds a job's load of a database after `allowance` bytes, until `is_open` is set."""

    def __init__(self, job, allowance):
        self.allowance, self.lock = allowance, threading.Lock()
        super().__init__(job)

    def admit(self, size):
        with self.lock:
            self.allowance -= size if "loading" in self.job.log() else 0
            if self.allowance >= 0:
                return
        self.is_holding.set()
        self.is_open.wait()


class Throttle(Detour):
    """Until `is_open` is set, bulk data trickles to the job, while short answers pass at once."""

    BULK_BYTES, BYTES_A_SECOND = 30_000, 30_000

    def admit(self, size):
        if size > self.BULK_BYTES:
            self.is_holding.set()
            self.is_open.wait(size / self.BYTES_A_SECOND)


class StartGate(Detour):
    """Holds the answers to a job that has made its plan, until `is_open` is set."""

    def admit(self, size):
        if "starting with" in self.job.log():
            self.is_holding.set()
            self.is_open.wait()
