"""gcp-storage-emulator on loopback, which can also be told to fail: `python gs_emulator.py PORT`.

GET /fault/STATUS/FIRST/COUNT answers COUNT requests with STATUS, from the FIRST that follows, counted from 0.
It returns the requests that came since the last such order, each with whether it was failed.
Unlike the plain emulator, it names an object's generation, without which tensorstore reads no part of an object.
"""

import json
import sys
import threading

from gcp_storage_emulator import server, storage

end_headers = server.RequestHandler.end_headers
handle, seen, order = server.Router.handle, [], {"status": 0, "failing": range(0)}


def reply(handler, status, value):
    content = json.dumps(value).encode()
    handler.send_response(status)
    handler.send_header("Content-Type", "application/json")
    handler.send_header("Content-Length", str(len(content)))
    handler.end_headers()
    handler.wfile.write(content)


def handle_or_fail(router, method):
    handler = router._request_handler
    if handler.path.startswith("/fault/"):
        status, first, count = map(int, handler.path.split("/")[2:])
        order.update(status=status, failing=range(first, first + count))
        reply(handler, 200, seen)
        seen.clear()
    elif "computeMetadata" in handler.path or handler.path == "/":
        handle(router, method)
    else:
        seen.append((f"{method} {handler.path}", fails := len(seen) in order["failing"]))
        if not fails:
            handler.end_headers = lambda: (handler.send_header("x-goog-generation", "1"), end_headers(handler))
            return handle(router, method)
        handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        reply(handler, order["status"], {"error": {"code": order["status"], "message": "An injected fault"}})


if __name__ == "__main__":
    server.Router.handle = handle_or_fail
    # It would write out the metadata of every object that it ever held at each change, to be read at a restart.
    storage.Storage._write_config_to_file = lambda _: None
    server.server.HTTPServer.request_queue_size = 128  # or parallel requests would wait a second to be sent again
    with server.create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="podtune"):
        threading.Event().wait()
