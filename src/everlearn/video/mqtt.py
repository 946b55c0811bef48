"""Publishing a watch's answers to MQTT, as a sensor that Home Assistant discovers."""

import hashlib
import json
import logging
import os
import re
import socket
import threading
import zlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from everlearn.errors import EverlearnError, SettingError, cause_of, needing
from everlearn.names import without_secrets
from everlearn.results import Event

PORTS = {"mqtt": 1883, "mqtts": 8883}
WAIT_SECONDS = 10
LONGEST_STATE = 255
UNKNOWN = "not recognised"
# Home Assistant takes the last three to mean that there is no reading.
RESERVED = (UNKNOWN, "unknown", "unavailable", "None")
HOME_ASSISTANT = "homeassistant"
# A board's serial number comes first, since the cards of a fleet are often copies of one.
DEVICE_IDS = (Path("/proc/device-tree/serial-number"), Path("/etc/machine-id"))

log = logging.getLogger(__name__)


class Sensor:
    """Only the latest of each message is kept, and sent again whenever someone may have lost it."""

    def __init__(self, url: str, name: str) -> None:
        with needing("video", "MQTT"):
            from paho.mqtt.client import Client
            from paho.mqtt.enums import CallbackAPIVersion
        url = url if "://" in url else f"mqtt://{url}"
        self._shown = without_secrets(url)
        self._lock, self._answered = threading.Lock(), threading.Event()
        self._refusal: str | None = "it did not answer"
        self._topic = f"everlearn/{(identifier := identifier_of(name))}"
        config = {
            "name": name,
            "unique_id": f"everlearn_{identifier}",
            "state_topic": f"{self._topic}/state",
            "json_attributes_topic": f"{self._topic}/event",
            "availability_topic": f"{self._topic}/availability",
        }
        self._latest = {
            f"{HOME_ASSISTANT}/sensor/everlearn_{identifier}/config": json.dumps(config),
            f"{self._topic}/availability": "offline",
        }
        # By its name the broker ends a dead connection at once. Otherwise that one's will would
        # come a minute later, and mark a working sensor as offline.
        self._client = client = Client(CallbackAPIVersion.VERSION2, f"everlearn_{identifier}")
        client.on_connect, client.on_message = self._on_connect, self._on_message
        client.on_disconnect = self._on_disconnect
        client.will_set(f"{self._topic}/availability", "offline", retain=True)
        client.reconnect_delay_set(1, 30)
        self._connect(url)
        log.info("Publishing to %s at %s.", self._topic, self._shown)

    def publish(self, event: Event) -> None:
        messages = {"event": json.dumps(asdict(event))}
        if event.label is not None:
            messages["state"] = UNKNOWN if event.unknown else state_of(event.label)
        # Last, so that an old state is never shown as a current one.
        messages["availability"] = "offline" if event.error else "online"
        self._send({f"{self._topic}/{topic}": text for topic, text in messages.items()})

    def close(self) -> None:
        """The will covers only an unexpected end."""
        self._client.on_disconnect = None
        with suppress(RuntimeError, ValueError):  # the broker is away
            last = self._client.publish(f"{self._topic}/availability", "offline", retain=True)
            last.wait_for_publish(WAIT_SECONDS)
        self._client.disconnect()
        self._client.loop_stop()

    def _connect(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            host, port = parts.hostname or "", parts.port or PORTS[parts.scheme]
        except (ValueError, KeyError):
            host = ""
        if (
            not host
            or parts.scheme not in PORTS
            or "@" in parts.path + parts.query + parts.fragment
        ):
            raise SettingError(
                "Give the broker as mqtt://USER:PASSWORD@HOST:PORT, or with mqtts. Write /, ? "
                "and # in a password as %2F, %3F and %23."
            )
        if parts.username:
            self._client.username_pw_set(unquote(parts.username), unquote(parts.password or ""))
        if parts.scheme == "mqtts":
            self._client.tls_set()
        try:
            self._client.connect(host, port)
        except (OSError, ValueError) as error:
            self._refusal = cause_of(error)
        else:
            self._client.loop_start()
            self._answered.wait(WAIT_SECONDS)
        if refusal := self._refusal:
            self.close()
            raise EverlearnError(f"Cannot use the MQTT broker at {self._shown}: {refusal}.")

    def _send(self, messages: dict[str, str] | None = None) -> None:
        """These, or all again. At QoS 0, as paho queues others without bound while offline."""
        with self._lock:
            for topic, text in list((messages or self._latest).items()):
                self._latest.pop(topic, None)  # which keeps them in the order that they were sent
                self._latest[topic] = text
                self._client.publish(topic, text, retain=True)

    def _on_connect(self, client: Any, _: Any, flags: Any, reason: Any, properties: Any) -> None:
        self._refusal = str(reason) if reason.is_failure else None
        self._answered.set()
        if not reason.is_failure:
            client.subscribe(f"{HOME_ASSISTANT}/status")
            self._send()

    def _on_message(self, client: Any, _: Any, message: Any) -> None:
        if message.payload == b"online":
            self._send()

    def _on_disconnect(self, *_: Any) -> None:
        if self._refusal is None:
            log.warning("Lost the MQTT broker at %s. Trying again.", self._shown)


def default_name(model: Path) -> str:
    """It differs between devices, whose models and even hosts may have one name, and folders."""
    device = next((file.read_bytes() for file in DEVICE_IDS if os.access(file, os.R_OK)), b"")
    digest = hashlib.sha256(device + os.fsencode(os.path.abspath(model)))  # noqa: PTH100 (keeps links)
    return f"{model.stem}-{socket.gethostname().partition('.')[0]}-{digest.hexdigest()[:6]}"


def identifier_of(name: str) -> str:
    """Safe in a topic. Names that had to change stay apart by a checksum."""
    safe = re.sub(r"[^a-zA-Z0-9_-]+", "_", name)[:64]
    checksum = zlib.crc32(name.encode(errors="backslashreplace"))
    return safe if name and safe == name else f"{safe}_{checksum:08x}"


def state_of(label: str) -> str:
    return f"{label} (class)" if label in RESERVED else label[:LONGEST_STATE]
