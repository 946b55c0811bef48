"""What a box is to do, and the TOML file that says so.

The file holds passwords, so no message quotes one of its values as it stands.
"""

import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec

from everlearn.errors import EverlearnError, SettingError, cause_of, needing, require
from everlearn.images.views import Region, parse_region
from everlearn.names import ADDRESS, class_name, new_name, spelling_key, without_secrets
from everlearn.runtime.files import write_atomically
from everlearn.video.certificates import Trust
from everlearn.video.debouncing import checked_hold
from everlearn.video.mqtt import Device, Entity, split_broker_url, unique_key
from everlearn.video.saving import MOST_KEPT, checked_keep
from everlearn.video.sources import names_camera, open_source

LARGEST_FILE = 2**15
MOST_SENSORS = 32
BYTE_ORDER_MARK = "\ufeff"
LOGIN = re.compile(r"^[^/\\]+:[^/\\].*@")
BACKSLASH_ADVICE = "Write a Windows path with /, or between single quotes."

TEXT = str, "a text in quotes"
# The type of each key's value, and that in words.
BOX_KEYS: Mapping[str, tuple[Any, str]] = {
    "name": TEXT,
    "mqtt": TEXT,
    "sensor": (list[dict[str, Any]], "a table headed [[sensor]], in double brackets"),
}
SENSOR_KEYS: Mapping[str, tuple[Any, str]] = {
    "name": (str | int, TEXT[1]),
    "model": TEXT,
    "source": (str | int, TEXT[1]),
    "region": (list[float] | str, "four numbers, such as [0.25, 0, 1, 0.5]"),
    "on": (str | int, "a class's name in quotes"),
    "hold": (float, "a number of seconds"),
    "among": (list[str | int], 'a list of classes, such as ["open", "shut"]'),
    "save_unsure": TEXT,
    "keep": (int, "a whole number"),
    "trust": TEXT,
}
NEEDED_KEYS = ("name", "model", "source")


@dataclass(frozen=True)
class SensorSettings:
    name: str
    model: Path
    source: str
    region: Region | None = None
    """With None, the model's own holds."""
    on: str | None = None
    """The class that a binary sensor is on for."""
    hold: float = 0
    among: list[str] | None = None
    save_unsure: Path | None = None
    keep: int = MOST_KEPT
    trust: Path | None = None


@dataclass(frozen=True)
class BoxSettings:
    sensors: list[SensorSettings]
    mqtt: str | None = None
    name: str | None = None
    """In a file, the box's. Otherwise, that of its one sensor in MQTT."""
    file: "ConfigFile | None" = None

    def entity_of(self, sensor: SensorSettings) -> Entity:
        """Unless the user names it, its key is one that no other box of a fleet can have."""
        if self.file is None:
            key = self.name or unique_key(sensor.name, sensor.model)
            return Entity(self.name or sensor.name, key, Device.of(None), sensor.on)
        key = f"{sensor.name}-{self.name}" if self.name else unique_key(sensor.name, self.file.path)
        return Entity(sensor.name, key, Device.of(self.name), sensor.on)

    def blaming(self, sensor: SensorSettings, key: str) -> AbstractContextManager[None]:
        """Around the use of a setting, so that an error says where in the file that is."""
        return self.file.blaming(self.sensors.index(sensor), key) if self.file else nullcontext()


class ConfigFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._shown = without_secrets(path.as_posix())
        self._writing = threading.Lock()
        _, self._document = self._read()

    def settings(self) -> BoxSettings:
        given = self._checked(self._document.unwrap(), BOX_KEYS, None)
        tables = given.pop("sensor", [])
        require(
            0 < len(tables) <= MOST_SENSORS,
            f"{self._shown} needs from 1 to {MOST_SENSORS} tables headed [[sensor]], each with a "
            "name, a model and a source.",
        )
        if "mqtt" in given:
            with self.blaming(None, "mqtt"):
                split_broker_url(given["mqtt"])
        sensors: list[SensorSettings] = []
        for number, table in enumerate(tables):
            sensor = self._sensor(table, number)
            with self.blaming(number, "name"):
                taken = [spelling_key(each.name) for each in sensors]
                require(spelling_key(sensor.name) not in taken, "Another sensor has this name.")
            sensors.append(sensor)
        return BoxSettings(sensors, file=self, **given)

    def save_region(self, name: str, region: Region) -> None:
        """The rest of the file stays as it is now, with its comments and any later edit."""
        with self._writing:
            mark, document = self._read()
            tables = document.get("sensor", [])
            table = next((at for at in tables if _name(at.get("name", "?")) == name), None)
            if table is None:
                raise EverlearnError(f"{self._shown} no longer has this sensor. Restart everlearn.")
            is_windows = "\r\n" in document.as_string()
            table["region"] = list(region)
            text = mark + document.as_string()
            if is_windows:  # tomlkit ends a line of its own as Unix does
                text = re.sub(r"\r?\n", "\r\n", text)
            write_atomically(self.path, lambda draft: draft.write_bytes(text.encode()))

    @contextmanager
    def blaming(self, number: int | None, key: str) -> Iterator[None]:
        """Around the use of a key of the sensor with that number, or with None of the box."""
        try:
            yield
        except EverlearnError as error:
            line = self._line_of(number, key)
            raise SettingError(f"{self._shown}, line {line}: {error}") from None

    def _read(self) -> tuple[str, Any]:
        """Any byte order mark, and tomlkit's document."""
        with needing("video", "A config"):
            from tomlkit import parse
            from tomlkit.exceptions import TOMLKitError
        try:
            with self.path.open("rb") as file:
                data = file.read(LARGEST_FILE + 1)
            require(len(data) <= LARGEST_FILE, f"{self._shown} is too large for a config.")
            text = data.decode()
        except OSError as error:
            raise SettingError(f"Cannot read {self._shown}: {cause_of(error)}.") from None
        except UnicodeError:
            raise SettingError(f"{self._shown} is not UTF-8 text. Save it as UTF-8.") from None
        mark = BYTE_ORDER_MARK * text.startswith(BYTE_ORDER_MARK)
        text = text.removeprefix(mark)
        try:
            return mark, parse(text)
        except TOMLKitError as error:
            # Without the key that it quotes, which may be anything that was typed.
            cause = re.sub(r' ".*"|\.? at line \d+ col \d+$|\.$', "", str(error))
        line = _line_that_adds(text, "", lambda _: True)
        has_backslash = "\\" in "".join(text.splitlines()[line - 1 : line])
        advice = BACKSLASH_ADVICE if has_backslash else 'Each line is like name = "gate".'
        raise SettingError(f"{self._shown}, line {line}: This is not TOML. {cause}. {advice}")

    def _checked(
        self, table: dict[str, Any], keys: Mapping[str, tuple[Any, str]], number: int | None
    ) -> dict[str, Any]:
        for key, value in table.items():
            with self.blaming(number, key):
                require(key in keys, _no_such_key(key, keys))
                kind, in_words = keys[key]
                try:
                    msgspec.convert(value, kind)
                except msgspec.ValidationError:
                    raise SettingError(f"{key} must be {in_words}.") from None
                if isinstance(value, str):
                    require(bool(value.strip()), f"{key} is empty.")
                    require(
                        not re.search(r"[\x00-\x1f]", value),
                        f"{key} has a tab or a line break in it. {BACKSLASH_ADVICE}",
                    )
        return table

    def _sensor(self, table: dict[str, Any], number: int) -> SensorSettings:
        given = self._checked(table, SENSOR_KEYS, number)
        for key in NEEDED_KEYS:
            with self.blaming(number, key):
                require(key in given, f"This sensor needs a {key}.")
        readers: dict[str, Any] = {
            "name": _name,
            "model": self._path,
            "source": self._source,
            "region": parse_region,
            "on": class_name,
            "hold": checked_hold,
            "among": lambda names: list(map(class_name, names)),
            "save_unsure": self._path,
            "keep": checked_keep,
            "trust": self._certificate,
        }
        values = {}
        for key, value in given.items():
            with self.blaming(number, key):
                values[key] = readers[key](value)
        sensor = SensorSettings(**values)
        with self.blaming(number, "source"):
            open_source(sensor.source, sensor.trust)  # which checks it, and connects to nothing
        return sensor

    def _path(self, given: str) -> Path:
        require(not ADDRESS.match(given), "This must be a path. A camera's address is a source.")
        require(not LOGIN.search(given), "This must be a path. It looks like a camera's login.")
        return self.path.parent / os.path.expanduser(given)  # noqa: PTH111 (pathlib may raise)

    def _certificate(self, given: str) -> Path:
        Trust(path := self._path(given))  # which reads it
        return path

    def _source(self, given: str | int) -> str:
        if names_camera(name := str(given).strip()):
            return name
        clip = self.path.parent / os.path.expanduser(name)  # noqa: PTH111
        require(
            os.path.isfile(clip),  # noqa: PTH113 (pathlib fails on a long name)
            f"There is no clip at {without_secrets(name)!r}. Paths start at the config's folder, "
            "and a camera's address starts with rtsp:// or the like.",
        )
        return str(clip.absolute())

    def _line_of(self, number: int | None, key: str) -> int:
        """That of the key or, if a sensor lacks it, of the sensor's heading."""

        def table_in(document: dict[str, Any]) -> dict[str, Any] | None:
            tables = [document] if number is None else document.get("sensor", [])[number:]
            return tables[0] if tables else None

        text = self._document.as_string()
        if key in (table_in(self._document.unwrap()) or {}):
            return _line_that_adds(text, key, lambda before: key not in (table_in(before) or {}))
        return _line_that_adds(text, "sensor", lambda before: table_in(before) is None)


def _line_that_adds(text: str, word: str, is_lacking: Callable[[dict[str, Any]], bool]) -> int:
    """The last line with the word, before which the text is whole TOML and still lacks a thing."""
    from tomlkit import parse
    from tomlkit.exceptions import TOMLKitError

    lines = text.split("\n")
    for before in reversed(range(len(lines))):
        earlier = "\n".join([*lines[:before], ""])
        with suppress(TOMLKitError):
            if word in lines[before] and is_lacking(parse(earlier).unwrap()):
                return before + 1
    return 1


def _name(given: str | int) -> str:
    require(not ADDRESS.match(str(given)), "A camera's address is a source, and not a name.")
    return new_name(given).strip()


def _no_such_key(key: str, keys: Mapping[str, object]) -> str:
    if key in BOX_KEYS:
        advice = "Put it at the top of the file, above the first [[sensor]]."
    elif key in SENSOR_KEYS:
        advice = "Put it under a line that says [[sensor]]."
    elif close := get_close_matches(key.lower(), keys, n=1):
        advice = f"Did you mean {close[0]!r}?"
    else:
        advice = f"The keys are: {', '.join(keys)}."
    return f"There is no key {without_secrets(key)!r} here. {advice}"
