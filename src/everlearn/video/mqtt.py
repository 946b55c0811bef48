"""Publishing a watch's answers to MQTT, as a sensor that Home Assistant discovers."""

import hashlib
import json
import logging
import os
import re
import socket
import ssl
import sys
import threading
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from everlearn.encoders.cache import cache_folder, key_of
from everlearn.errors import EverlearnError, SettingError, cause_of, needing
from everlearn.names import any_spelling, without_secrets
from everlearn.results import Event
from everlearn.runtime.files import Busy, locked

PORTS = {"mqtt": 1883, "mqtts": 8883}
WAIT_SECONDS = 10
LONGEST_STATE = 255
UNKNOWN = "not recognised"
# No class may have these as its state. Home Assistant takes the last three for no reading.
RESERVED = (UNKNOWN, "unknown", "unavailable", "None")
HOME_ASSISTANT = "homeassistant"
KINDS = ("sensor", "binary_sensor")
# A board's serial number comes first, since the cards of a fleet are often copies of one.
DEVICE_IDS = (Path("/proc/device-tree/serial-number"), Path("/etc/machine-id"))

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Device:
    """What Home Assistant lists a box's sensors under."""

    name: str
    identifier: str

    @classmethod
    def of(cls, name: str | None) -> "Device":
        """With no name, it is this machine."""
        if name is None:
            return cls(_host(), identifier_of(f"{_host()}-{_digest(b'')}"))
        return cls(name, identifier_of(name))


@dataclass(frozen=True)
class Entity:
    """A sensor as Home Assistant knows it."""

    name: str
    key: str
    """It names the topics, so no other sensor of the broker may have it."""
    device: Device
    on: str | None = None
    """For a binary sensor, the class that means "on"."""


class Publisher:
    """A sensor's connection to a broker. Each has its own, as a connection has only one will.

    It keeps the latest message of each topic, and sends them all again whenever the broker or Home
    Assistant may have lost them.
    """

    def __init__(
        self, url: str, entity: Entity, classes: Collection[str], *, patient: bool = False
    ) -> None:
        """A `patient` one keeps trying a broker that is away at the start, as after a power cut."""
        with needing("video", "MQTT"):
            from paho.mqtt.client import Client
            from paho.mqtt.enums import CallbackAPIVersion
        self._shown_url = without_secrets(_with_scheme(url))
        self._lock = threading.RLock()
        self._answered = threading.Event()
        self._refusal: str | None = "it did not answer"
        """Why the broker has not accepted the connection. None once it has."""

        self._on = entity.on
        self._classes = classes
        self._event: Event | None = None
        identifier = identifier_of(entity.key)
        unique_id = f"everlearn_{identifier}"
        topic = f"everlearn/{identifier}"
        self._state_topic = f"{topic}/state"
        self._event_topic = f"{topic}/event"
        self._availability_topic = f"{topic}/availability"
        discovery = {
            "name": entity.name,
            "unique_id": unique_id,
            "state_topic": self._state_topic,
            "json_attributes_topic": self._event_topic,
            "availability_topic": self._availability_topic,
            "device": {
                "identifiers": [f"everlearn_{entity.device.identifier}"],
                "name": entity.device.name,
                "model": "everlearn",
                "sw_version": version("everlearn"),
            },
        }
        kind, other_kind = KINDS[::-1] if entity.on else KINDS
        self._latest = {
            f"{HOME_ASSISTANT}/{other_kind}/{unique_id}/config": "",  # which it may have been once
            f"{HOME_ASSISTANT}/{kind}/{unique_id}/config": json.dumps(discovery),
            self._availability_topic: "offline",
        }

        # Given the same client id, the broker ends a dead connection at once. Otherwise that one's
        # will would come a minute later, and mark a working sensor as offline.
        self._client = Client(CallbackAPIVersion.VERSION2, client_id=unique_id)
        self._client.on_connect = self._on_connect
        self._client.on_connect_fail = self._on_connect_fail
        self._client.on_message = self._on_message
        self._client.on_disconnect = self._on_disconnect
        self._client.will_set(self._availability_topic, "offline", retain=True)
        self._client.reconnect_delay_set(min_delay=1, max_delay=30)
        self._connect(url, patient=patient)
        verb = "Will publish" if self._refusal else "Publishing"
        log.info("%s to %s at %s.", verb, topic, self._shown_url)

    def publish(self, event: Event) -> None:
        messages = {self._event_topic: json.dumps(asdict(event))}
        if event.label is not None:
            self._event = event
            messages[self._state_topic] = self._state_of(event)
        # Last, so that an old state is never shown as a current one.
        messages[self._availability_topic] = "offline" if event.error else "online"
        self._send(messages)

    def set_classes(self, classes: Collection[str]) -> None:
        """The model has changed, and a binary sensor's state may with it."""
        self._classes = classes
        if (
            self._event
            and (state := self._state_of(self._event)) != self._latest[self._state_topic]
        ):
            self._send({self._state_topic: state})

    def close(self) -> None:
        """Mark the sensor as offline, and disconnect. The will covers only an unexpected end."""
        self._client.on_disconnect = None
        with suppress(RuntimeError, ValueError):  # the broker is away
            last = self._client.publish(self._availability_topic, "offline", retain=True)
            last.wait_for_publish(WAIT_SECONDS)
        self._client.disconnect()
        self._client.loop_stop()

    def _state_of(self, event: Event) -> str:
        label, unknown = str(event.label), event.unknown
        if self._on is None:
            if unknown:
                return UNKNOWN
            return f"{label} (class)" if label in RESERVED else label[:LONGEST_STATE]
        # Once its class is renamed or forgotten, "off" would be a false answer for ever.
        if unknown or not (on := any_spelling(self._on, self._classes)):
            return "None"
        return "ON" if label == on else "OFF"

    def _connect(self, url: str, *, patient: bool) -> None:
        parts = split_broker_url(url)
        if parts.username:
            self._client.username_pw_set(unquote(parts.username), unquote(parts.password or ""))
        if parts.scheme == "mqtts":
            self._client.tls_set()
        address, away = _address_of(parts), False
        try:
            self._client.connect(*address)
        except (ssl.SSLError, ValueError) as error:
            self._refusal = cause_of(error)
        except OSError as error:
            self._refusal, away = cause_of(error), True
            if patient:
                self._client.connect_async(*address)
                self._client.loop_start()
        else:
            self._client.loop_start()
            away = not self._answered.wait(WAIT_SECONDS)
        if patient and away:
            self._answered.set()
            self._tell_of_connection()
        elif refusal := self._refusal:
            self.close()
            raise EverlearnError(f"Cannot use the MQTT broker at {self._shown_url}: {refusal}.")

    def _tell_of_connection(self) -> None:
        if refusal := self._refusal:
            log.warning(
                "Cannot use the MQTT broker at %s: %s. Trying again.", self._shown_url, refusal
            )
        else:
            log.info("Connected to the MQTT broker at %s.", self._shown_url)

    def _note_refusal(self, refusal: str | None) -> None:
        before, self._refusal = self._refusal, refusal
        # The first answer is for `_connect` to tell.
        if self._answered.is_set() and refusal != before:
            self._tell_of_connection()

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
        self._note_refusal(str(reason) if reason.is_failure else None)
        self._answered.set()
        if not reason.is_failure:
            client.subscribe(f"{HOME_ASSISTANT}/status")
            self._send_all_again()

    def _on_connect_fail(self, *_: Any) -> None:
        # paho passes no error, but calls this while it handles one, such as a bad certificate.
        if error := sys.exc_info()[1]:
            self._note_refusal(cause_of(error))

    def _on_message(self, client: Any, _: Any, message: Any) -> None:
        if message.payload == b"online":
            self._send_all_again()

    def _on_disconnect(self, *_: Any) -> None:
        if self._refusal is None:
            self._refusal = "the connection was lost"
            log.warning("Lost the MQTT broker at %s. Trying again.", self._shown_url)


def _with_scheme(url: str) -> str:
    return url if "://" in url else f"mqtt://{url}"


def split_broker_url(url: str) -> SplitResult:
    """The parts of a URL, which is refused unless its scheme, host and port can be used."""
    with suppress(ValueError):
        parts = urlsplit(_with_scheme(url))
        _ = parts.port  # which raises unless it is a port's number
        # A password's /, ? or # ends the host early, and leaves the @ in a later part.
        password_is_split = "@" in parts.path + parts.query + parts.fragment
        if parts.scheme in PORTS and parts.hostname and not password_is_split:
            return parts
    raise SettingError(
        "Give the broker as mqtt://USER:PASSWORD@HOST:PORT, or with mqtts. Write /, ? "
        "and # in a password as %2F, %3F and %23."
    )


def _address_of(parts: SplitResult) -> tuple[str, int]:
    return str(parts.hostname), parts.port or PORTS[parts.scheme]


@contextmanager
def reserved(url: str, entity: Entity) -> Iterator[None]:
    """Keep the other processes that share this cache from publishing as that sensor.

    They would share its topics, and the broker would disconnect each for the other.
    """
    key = key_of(_address_of(split_broker_url(url)), entity.key)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(cache_folder() / "sensors" / key, patience=0))
        except Busy:
            raise EverlearnError(
                f"Another process here already publishes as {entity.key}. Stop it, or give each "
                "its own name."
            ) from None
        except (EverlearnError, OSError):
            pass  # a device with no writable cache may publish too
        yield


def unique_key(name: str, file: Path) -> str:
    """A key for the sensor of this name and file on this device. Even hosts may share a name."""
    location = os.fsencode(os.path.abspath(file))  # noqa: PTH100 (keeps links)
    return f"{name}-{_host()}-{_digest(location)}"


def _host() -> str:
    return socket.gethostname().partition(".")[0]


def _digest(location: bytes) -> str:
    device_id = next((file.read_bytes() for file in DEVICE_IDS if os.access(file, os.R_OK)), b"")
    return hashlib.sha256(device_id + location).hexdigest()[:6]


def identifier_of(name: str) -> str:
    """A form of the name that is safe in a topic. Names that change stay apart by a checksum."""
    safe = re.sub(r"[^a-zA-Z0-9_-]+", "_", name)[:64]
    if name and safe == name:
        return name
    checksum = zlib.crc32(name.encode(errors="backslashreplace"))
    return f"{safe}_{checksum:08x}"
