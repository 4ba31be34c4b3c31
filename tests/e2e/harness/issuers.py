"""Stand-ins for what gives out identities: the SPIFFE Workload API on a Unix socket, and an OIDC issuer."""

import asyncio
import base64
import contextlib
import datetime
import hashlib
import http.server
import json
import threading
import time
import uuid
from urllib.parse import parse_qsl, urlencode, urlsplit

import grpclib.server
import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from grpclib.const import Cardinality, Handler
from grpclib.encoding.base import CodecBase


class Authority:
    """One generation of a trust domain's keys."""

    def __init__(self):
        self.key, self.kid = ec.generate_private_key(ec.SECP256R1()), uuid.uuid4().hex
        self.name = x509.Name.from_rfc4514_string(f"CN={self.kid}")
        self.root = self.sign(self.name, self.key, x509.BasicConstraints(True, None), 3600)

    def sign(self, subject, key, extension, seconds):
        now = datetime.datetime.now(datetime.UTC)
        validity = now - datetime.timedelta(minutes=1), now + datetime.timedelta(seconds=seconds)
        builder = x509.CertificateBuilder(self.name, subject, key.public_key(), x509.random_serial_number(), *validity)
        for each in extension if isinstance(extension, list) else [extension]:
            builder = builder.add_extension(each, not isinstance(each, x509.SubjectAlternativeName))
        return builder.sign(self.key, hashes.SHA256())

    def leaf(self, spiffe_id=None, subject="O=test", seconds=3600):
        key = ec.generate_private_key(ec.SECP256R1())
        extensions = [x509.BasicConstraints(False, None), x509.KeyUsage(True, *[False] * 8)]
        extensions += [x509.SubjectAlternativeName([x509.UniformResourceIdentifier(spiffe_id)])] if spiffe_id else []
        return self.sign(x509.Name.from_rfc4514_string(subject), key, extensions, seconds), key

    def write(self, directory, **options):
        """The files that `Gateway.http` takes as `cert`."""
        certificate, key = self.leaf(**options)
        directory.mkdir()
        (directory / "svid.pem").write_bytes(certificate.public_bytes(Encoding.PEM))
        (directory / "svid.key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        (directory / "bundle.pem").write_bytes(self.root.public_bytes(Encoding.PEM))
        return directory

    def jwk(self):
        return jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key(), as_dict=True) | {"kid": self.kid}

    def token(self, seconds=600, **claims):
        claims = {"aud": "sandgate", "exp": int(time.time() + seconds)} | claims
        return jwt.encode(claims, self.key, "ES256", {"kid": self.kid})


def field(number, *parts):
    """A length-delimited protobuf field, which is the only kind that the Workload API's replies have."""
    data = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    size, length = len(data), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + data


class Bytes(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message, _):
        return message

    def decode(self, data, _):
        return data


class WorkloadApi:
    """Gives every caller `spiffe_id`. Its domain's last authority signs, and `publish` sends the state anew."""

    def __init__(self, path, spiffe_id, domains, seconds=3600):
        self.socket, self.path, self.id, self.domains, self.seconds = (
            f"unix://{path}",
            path,
            spiffe_id,
            domains,
            seconds,
        )
        self.version, self.own = 0, urlsplit(spiffe_id).netloc

    def publish(self):
        self.version += 1

    def certificates(self):
        certificate, key = self.domains[self.own][-1].leaf(self.id, seconds=self.seconds)
        roots = {name: [each.root.public_bytes(Encoding.DER) for each in all] for name, all in self.domains.items()}
        der = key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption())
        svid = (
            field(1, self.id),
            field(2, certificate.public_bytes(Encoding.DER)),
            field(3, der),
            field(4, *roots.pop(self.own)),
        )
        return field(1, *svid) + b"".join(
            field(3, field(1, f"spiffe://{name}"), field(2, *all)) for name, all in roots.items()
        )

    def keys(self):
        sets = {name: json.dumps({"keys": [each.jwk() for each in all]}) for name, all in self.domains.items()}
        return b"".join(field(1, field(1, f"spiffe://{name}"), field(2, keys)) for name, keys in sets.items())

    def token(self):
        return field(1, field(1, self.id), field(2, self.domains[self.own][-1].token(self.seconds, sub=self.id)))

    def __mapping__(self):
        def answering(make, cardinality):
            async def answer(stream):
                assert stream.metadata["workload.spiffe.io"] == "true"
                await stream.recv_message()
                while True:
                    sent = self.version
                    await stream.send_message(make())
                    if not cardinality.server_streaming:
                        return
                    while sent == self.version:
                        await asyncio.sleep(0.02)

            return Handler(answer, cardinality, bytes, bytes)

        return {
            "/SpiffeWorkloadAPI/FetchX509SVID": answering(self.certificates, Cardinality.UNARY_STREAM),
            "/SpiffeWorkloadAPI/FetchJWTBundles": answering(self.keys, Cardinality.UNARY_STREAM),
            "/SpiffeWorkloadAPI/FetchJWTSVID": answering(self.token, Cardinality.UNARY_UNARY),
        }

    def __enter__(self):
        started, self.stopping = threading.Event(), False

        async def serve():
            server, transports = grpclib.server.Server([self], codec=Bytes()), []

            def accept():
                protocol = server._protocol_factory()
                made = protocol.connection_made
                protocol.connection_made = lambda transport: (transports.append(transport), made(transport))
                return protocol

            listener = await asyncio.get_running_loop().create_unix_server(accept, str(self.path))
            started.set()
            while not self.stopping:
                await asyncio.sleep(0.02)
            listener.close()
            await asyncio.sleep(0.02)
            # As when an agent's process ends. grpclib would leave them open and unread until they are collected.
            for transport in transports:
                transport.abort()
            await asyncio.sleep(0.02)

        self.thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        self.thread.start()
        assert started.wait(30)
        return self

    def __exit__(self, *_):
        self.stopping = True
        self.thread.join()


class OidcIssuer(http.server.BaseHTTPRequestHandler):
    """For `serving`, with `authorities`, and for the code flow, the `person` who is signed in."""

    def do_GET(self):
        url, issuer = urlsplit(self.path), f"http://127.0.0.1:{self.server.server_port}"
        self.server.seen.append(url.path)
        if url.path == "/authorize":
            asked = self.server.asked = dict(parse_qsl(url.query))
            return self.answer(
                302, {}, Location=f"{asked['redirect_uri']}?{urlencode({'code': 'c', 'state': asked['state']})}"
            )
        endpoints = {"jwks_uri": "keys", "authorization_endpoint": "authorize", "token_endpoint": "token"}
        discovery = {"issuer": issuer} | {name: f"{issuer}/{path}" for name, path in endpoints.items()}
        self.answer(
            200, {"keys": [each.jwk() for each in self.server.authorities]} if url.path == "/keys" else discovery
        )

    def do_POST(self):
        form, asked = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode())), self.server.asked
        challenge = (
            base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).rstrip(b"=").decode()
        )
        claims = {
            "iss": f"http://127.0.0.1:{self.server.server_port}",
            "aud": asked["client_id"],
            "nonce": asked["nonce"],
        }
        token = self.server.authorities[-1].token(**claims | self.server.person)
        self.answer(200 if challenge == asked["code_challenge"] else 400, {"id_token": token})

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
