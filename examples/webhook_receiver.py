"""Receives crack-streamer's webhook, verifies each signature, and prints each crack.

Usage: python webhook_receiver.py PORT, with the sender's `whsec_` key in CRACK_STREAMER_SIGNING_KEY.
"""

import base64
import hmac
import json
import os
import sys
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

MAX_AGE_S = 300
MAX_BODY_BYTES = 100_000_000
SIGNING_KEY = base64.b64decode(os.environ["CRACK_STREAMER_SIGNING_KEY"].removeprefix("whsec_"))
received_ids: set[str] = set()


def describe_crack(crack: dict[str, Any]) -> str:
    grade = " or ".join(crack["severity"]["possible_states"]) if crack["severity"] else "ungraded"
    text = f"{crack['source']}: {grade} crack {crack['id']}"
    if (width_mm := crack["graded_width_mm"]) is None:
        return text
    return f"{text}, {'at most ' if crack['graded_width_is_upper_bound'] else ''}{width_mm:.2f} mm wide"


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(min(int(self.headers.get("Content-Length", 0)), MAX_BODY_BYTES))
        is_authentic = self.verify_signature(body)
        # Delivery is at least once, so an event may arrive again with the same id.
        if is_authentic and self.headers["webhook-id"] not in received_ids:
            received_ids.add(self.headers["webhook-id"])
            event = json.loads(body)
            # A review that changes a grade contains the crack.
            if crack := event if event["type"] == "crack" else event.get("crack"):
                print(describe_crack(crack), flush=True)
        self.send_response(HTTPStatus.NO_CONTENT if is_authentic else HTTPStatus.UNAUTHORIZED)
        self.end_headers()

    def verify_signature(self, body: bytes) -> bool:
        message_id, timestamp = self.headers.get("webhook-id", ""), self.headers.get("webhook-timestamp", "")
        if not timestamp.isdecimal() or abs(time.time() - int(timestamp)) > MAX_AGE_S:
            return False
        digest = hmac.digest(SIGNING_KEY, f"{message_id}.{timestamp}.".encode() + body, "sha256")
        return hmac.compare_digest(
            b"v1," + base64.b64encode(digest), self.headers.get("webhook-signature", "").encode()
        )


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), WebhookHandler).serve_forever()
