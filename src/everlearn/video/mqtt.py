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
from urllib.parse import SplitResult, unquote, urlsplit

from everlearn.errors import EverlearnError, SettingError, cause_of, needing
from everlearn.names import without_secrets
from everlearn.results import Event

PORTS = {"mqtt": 1883, "mqtts": 8883}
WAIT_SECONDS = 10
LONGEST_STATE = 255
UNKNOWN = "not recognised"
# No class may have these as its state. Home Assistant takes the last three for no reading.
RESERVED = (UNKNOWN, "unknown", "unavailable", "None")
HOME_ASSISTANT = "homeassistant"
# A board's serial number comes first, since the cards of a fleet are often copies of one.
DEVICE_IDS = (Path("/proc/device-tree/serial-number"), Path("/etc/machine-id"))

log = logging.getLogger(__name__)


class Sensor:
    """A connection to a broker, to which events are published.

    It keeps the latest message of each topic, and sends them all again whenever the broker or Home
    Assistant may have lost them.
    """

    def __init__(self, url: str, name: str) -> None:
        with needing("video", "MQTT"):
            from paho.mqtt.client import Client
            from paho.mqtt.enums import CallbackAPIVersion
        url = url if "://" in url else f"mqtt://{url}"
        self._shown_url = without_secrets(url)
        self._lock = threading.RLock()
        self._answered = threading.Event()
        self._refusal: str | None = "it did not answer"
        """Why the broker has not accepted the connection. None once it has."""

        identifier = identifier_of(name)
        unique_id = f"everlearn_{identifier}"
        topic = f"everlearn/{identifier}"
        self._state_topic = f"{topic}/state"
        self._event_topic = f"{topic}/event"
        self._availability_topic = f"{topic}/availability"
        discovery = {
            "name": name,
            "unique_id": unique_id,
            "state_topic": self._state_topic,
            "json_attributes_topic": self._event_topic,
            "availability_topic": self._availability_topic,
        }
        self._latest = {
            f"{HOME_ASSISTANT}/sensor/{unique_id}/config": json.dumps(discovery),
            self._availability_topic: "offline",
        }

        # Given the same client id, the broker ends a dead connection at once. Otherwise that one's
        # will would come a minute later, and mark a working sensor as offline.
        self._client = Client(CallbackAPIVersion.VERSION2, client_id=unique_id)
        self._client.on_connect = self._on_connect
        self._client.on_message = self._on_message
        self._client.on_disconnect = self._on_disconnect
        self._client.will_set(self._availability_topic, "offline", retain=True)
        self._client.reconnect_delay_set(min_delay=1, max_delay=30)
        self._connect(url)
        log.info("Publishing to %s at %s.", topic, self._shown_url)

    def publish(self, event: Event) -> None:
        messages = {self._event_topic: json.dumps(asdict(event))}
        if event.label is not None:
            messages[self._state_topic] = UNKNOWN if event.unknown else _state_of(event.label)
        # Last, so that an old state is never shown as a current one.
        messages[self._availability_topic] = "offline" if event.error else "online"
        self._send(messages)

    def close(self) -> None:
        """Mark the sensor as offline, and disconnect. The will covers only an unexpected end."""
        self._client.on_disconnect = None
        with suppress(RuntimeError, ValueError):  # the broker is away
            last = self._client.publish(self._availability_topic, "offline", retain=True)
            last.wait_for_publish(WAIT_SECONDS)
        self._client.disconnect()
        self._client.loop_stop()

    def _connect(self, url: str) -> None:
        parts = _split_broker_url(url)
        if parts.username:
            self._client.username_pw_set(unquote(parts.username), unquote(parts.password or ""))
        if parts.scheme == "mqtts":
            self._client.tls_set()
        try:
            self._client.connect(str(parts.hostname), parts.port or PORTS[parts.scheme])
        except (OSError, ValueError) as error:
            self._refusal = cause_of(error)
        else:
            self._client.loop_start()
            self._answered.wait(WAIT_SECONDS)
        if refusal := self._refusal:
            self.close()
            raise EverlearnError(f"Cannot use the MQTT broker at {self._shown_url}: {refusal}.")

    def _send(self, messages: dict[str, str]) -> None:
        """At QoS 0, since paho queues other messages without bound while it is offline."""
        with self._lock:
            for topic, text in messages.items():
                self._latest.pop(topic, None)  # which keeps them in the order that they were sent
                self._latest[topic] = text
                self._client.publish(topic, text, retain=True)

    def _send_all_again(self) -> None:
        with self._lock:
            self._send(self._latest.copy())

    def _on_connect(self, client: Any, _: Any, flags: Any, reason: Any, properties: Any) -> None:
        self._refusal = str(reason) if reason.is_failure else None
        self._answered.set()
        if not reason.is_failure:
            client.subscribe(f"{HOME_ASSISTANT}/status")
            self._send_all_again()

    def _on_message(self, client: Any, _: Any, message: Any) -> None:
        if message.payload == b"online":
            self._send_all_again()

    def _on_disconnect(self, *_: Any) -> None:
        if self._refusal is None:
            log.warning("Lost the MQTT broker at %s. Trying again.", self._shown_url)


def _split_broker_url(url: str) -> SplitResult:
    """The parts of a URL, which is refused unless its scheme, host and port can be used."""
    with suppress(ValueError):
        parts = urlsplit(url)
        _ = parts.port  # which raises unless it is a port's number
        # A password's /, ? or # ends the host early, and leaves the @ in a later part.
        password_is_split = "@" in parts.path + parts.query + parts.fragment
        if parts.scheme in PORTS and parts.hostname and not password_is_split:
            return parts
    raise SettingError(
        "Give the broker as mqtt://USER:PASSWORD@HOST:PORT, or with mqtts. Write /, ? "
        "and # in a password as %2F, %3F and %23."
    )


def default_name(model: Path) -> str:
    """A sensor's name for this file on this device. Models, and even hosts, may share a name."""
    device_id = next((file.read_bytes() for file in DEVICE_IDS if os.access(file, os.R_OK)), b"")
    location = os.fsencode(os.path.abspath(model))  # noqa: PTH100 (keeps links)
    digest = hashlib.sha256(device_id + location).hexdigest()
    host = socket.gethostname().partition(".")[0]
    return f"{model.stem}-{host}-{digest[:6]}"


def identifier_of(name: str) -> str:
    """A form of the name that is safe in a topic. Names that change stay apart by a checksum."""
    safe = re.sub(r"[^a-zA-Z0-9_-]+", "_", name)[:64]
    if name and safe == name:
        return name
    checksum = zlib.crc32(name.encode(errors="backslashreplace"))
    return f"{safe}_{checksum:08x}"


def _state_of(label: str) -> str:
    return f"{label} (class)" if label in RESERVED else label[:LONGEST_STATE]
