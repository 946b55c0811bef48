"""Making sure that an encrypted stream comes from the camera, before its password is sent."""

import socket
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from everlearn.errors import EverlearnError, cause_of, needing
from everlearn.video.decoding import VideoFault

TLS_PORTS = {"https": 443, "rtsps": 322, "rtmps": 443}


class Trust:
    """The system's authorities, or else the certificates in a PEM file."""

    def __init__(self, file: Path | None) -> None:
        self._own, self._file = file is not None, file or _systems_file()
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._context.check_hostname = not self._own
        self._context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        try:
            self._context.load_verify_locations(self._file)
        except OSError as error:
            raise EverlearnError(
                f"Cannot trust {self._file}: {cause_of(error)}. Give a certificate as a PEM file."
            ) from error

    def options(self, url: str, seconds: float) -> dict[str, str]:
        """Those with which FFmpeg verifies. A plain address needs them too, as it may redirect.

        FFmpeg calls any refusal an "input/output error", so the certificate is looked at first.
        """
        options = {"tls_verify": "1", "ca_file": str(self._file)}
        if not (usual_port := TLS_PORTS.get(url.partition(":")[0])):
            return options
        try:
            parts = urlsplit(url)
            place = parts.hostname, parts.port or usual_port
            with (
                socket.create_connection(place, seconds) as plain,
                self._context.wrap_socket(plain, server_hostname=parts.hostname) as secure,
            ):
                certificate, encoded = secure.getpeercert(), secure.getpeercert(binary_form=True)
        except ssl.SSLCertVerificationError as error:
            raise VideoFault(
                f"its certificate is not trusted ({error.verify_message.rstrip('.')}). If it is "
                "the camera's own, save it in a file, and give that with --trust"
            ) from None
        except (OSError, ValueError):  # FFmpeg meets the same fault, and names it
            return options
        # A camera's own certificate is made before it has an address, so it bears another name.
        if self._own and encoded and self._holds(encoded):
            options["verifyhost"] = _name_in(certificate)
        return options

    def _holds(self, encoded: bytes) -> bool:
        text = ssl.DER_cert_to_PEM_cert(encoded).encode()
        return b"".join(text.split()) in b"".join(self._file.read_bytes().split())


def _systems_file() -> Path:
    """The GnuTLS in PyAV's wheels would look in a place that only Red Hat's systems have."""
    if found := ssl.get_default_verify_paths().cafile:
        return Path(found)
    with needing("video", "A stream"):
        import certifi
    return Path(certifi.where())


def _name_in(certificate: Any) -> str:
    others = certificate.get("subjectAltName", ())
    names = [name for kind, name in others if kind in ("DNS", "IP Address")]
    names += [name for part in certificate["subject"] for key, name in part if key == "commonName"]
    return names[0] if names else ""
