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
    """The certificates to trust: those in the user's PEM file, or else the system's authorities."""

    def __init__(self, file: Path | None) -> None:
        self._users_own = file is not None
        self._file = file or _system_authorities()
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._context.check_hostname = not self._users_own
        self._context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        try:
            self._context.load_verify_locations(self._file)
        except OSError as error:
            raise EverlearnError(
                f"Cannot trust {self._file}: {cause_of(error)}. Give a certificate as a PEM file."
            ) from error

    def ffmpeg_options(self, url: str, timeout: float) -> dict[str, str]:
        """The options that make FFmpeg verify the server. A plain address may redirect to TLS.

        FFmpeg calls any refusal an "input/output error", so the certificate is looked at first.
        """
        options = {"tls_verify": "1", "ca_file": str(self._file)}
        scheme = url.partition(":")[0]
        if scheme not in TLS_PORTS:
            return options
        try:
            parts = urlsplit(url)
            address = (parts.hostname, parts.port or TLS_PORTS[scheme])
            with (
                socket.create_connection(address, timeout) as plain,
                self._context.wrap_socket(plain, server_hostname=parts.hostname) as secure,
            ):
                certificate = secure.getpeercert()
                der = secure.getpeercert(binary_form=True)
        except ssl.SSLCertVerificationError as error:
            raise VideoFault(
                f"its certificate is not trusted ({error.verify_message.rstrip('.')}). If it is "
                "the camera's own, save it in a file, and give that with --trust"
            ) from None
        except (OSError, ValueError):  # FFmpeg meets the same fault, and names it
            return options
        # A camera's own certificate is made before it has an address, so it bears another name.
        if self._users_own and der and self._file_contains(der):
            options["verifyhost"] = _host_named_in(certificate)
        return options

    def _file_contains(self, der: bytes) -> bool:
        """Whether this very certificate is in the file, however its lines are broken."""
        pem = ssl.DER_cert_to_PEM_cert(der).encode()
        return b"".join(pem.split()) in b"".join(self._file.read_bytes().split())


def _system_authorities() -> Path:
    """Their PEM file. The GnuTLS in PyAV's wheels would look only where Red Hat keeps it."""
    if file := ssl.get_default_verify_paths().cafile:
        return Path(file)
    with needing("video", "A stream"):
        import certifi
    return Path(certifi.where())


def _host_named_in(certificate: Any) -> str:
    for kind, name in certificate.get("subjectAltName", ()):
        if kind in ("DNS", "IP Address"):
            return name
    for part in certificate["subject"]:
        for key, name in part:
            if key == "commonName":
                return name
    return ""
