"""moto's S3 on loopback, which can also be told to fail: `python s3_emulator.py PORT`.

GET /fault/STATUS/FIRST/COUNT is as in gs_emulator.py. With ?kind=KIND, only those of that kind are counted and failed.
With ?late=1 a request is carried out before it fails, as when a reply is lost. Status 200 is a deletion that deletes
nothing, and says so only in its body. Unlike plain moto, it refuses to delete over 1,000 keys at once, as S3 does.
"""

import io
import json
import sys
import threading

from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

CODES = {400: "ExpiredToken", 403: "AccessDenied", 429: "SlowDown", 500: "InternalError", 503: "SlowDown"}
moto, one_at_a_time = create_backend_app("s3"), threading.Lock()
seen, order = [], {"status": 0, "failing": range(0), "kind": None, "late": False, "counted": 0}


def kind_of(request):
    """Such as `PUT uploadId`. tensorstore's requests, which have their own retries and errors, end in `array`."""
    words = [request.method, *(name for name in ("list-type", "delete", "uploads", "uploadId") if name in request.args)]
    words += ["copy"] * ("x-amz-copy-source" in request.headers)
    return " ".join(words + ["array"] * ("botocore" not in request.headers.get("User-Agent", "").lower()))


def failure(status, code):
    details = f"<Code>{code}</Code><Message>An injected fault</Message>"
    body = f"<Error>{details}</Error>"
    if status == 200:
        body = f"<DeleteResult><Error><Key>key</Key>{details}</Error></DeleteResult>"
    return Response(body, status, {"x-amz-bucket-region": "us-east-1"})


@Request.application
def serve(request):
    with one_at_a_time:  # moto's objects are not safe to share between threads
        if request.path.startswith("/fault/"):
            status, first, count = map(int, request.path.split("/")[2:])
            order.update(status=status, failing=range(first, first + count), counted=0)
            order.update(kind=request.args.get("kind"), late="late" in request.args)
            reply = Response(json.dumps(seen))
            seen.clear()
            return reply
        kind, body = kind_of(request), request.get_data()
        is_counted = order["kind"] in (None, kind)
        seen.append((f"{kind} {request.path}", fails := is_counted and order["counted"] in order["failing"]))
        order["counted"] += is_counted
        if kind == "POST delete" and body.count(b"<Key>") > 1000:
            return failure(400, "MalformedXML")
        if not fails or order["late"]:
            reply = Response.from_app(moto, request.environ | {"wsgi.input": io.BytesIO(body)}, buffered=True)
        return failure(order["status"], CODES.get(order["status"], "InternalError")) if fails else reply


if __name__ == "__main__":
    s3_backends[DEFAULT_ACCOUNT_ID]["aws"].create_bucket("podtune", "us-east-1")
    make_server("127.0.0.1", int(sys.argv[1]), serve, threaded=True).serve_forever()
