"""A certificate authority, and a mongod that requires TLS and authentication."""

from pathlib import Path

from .mongodb import MongoDB
from .workspace import Workspace, run


class CertificateAuthority:
    """A certificate authority whose files the servers can read."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.directory = workspace.create_directory("certificates")
        self.certificate = self.directory / "authority.crt"
        self._create_certificate("authority", "/CN=Test authority")

    def _create_certificate(self, name: str, subject: str, *arguments: str) -> None:
        key = ["-newkey", "rsa:2048", "-nodes", "-keyout", f"{name}.key"]
        certificate = ["-x509", "-days", "2", "-subj", subject, "-out", f"{name}.crt"]
        run(["openssl", "req", *key, *certificate, *arguments], cwd=self.directory)
        self.workspace.chown_to_server_account(self.directory / f"{name}.crt")

    def issue_certificate(
        self, subject: str, host: str = "IP:127.0.0.1", password: str = ""
    ) -> Path:
        """Returns a PEM file with a certificate and its key, encrypted if `password` is set."""
        name = f"issued-{len(list(self.directory.iterdir()))}"
        signing_options = ["-CA", "authority.crt", "-CAkey", "authority.key"]
        extensions = ["-addext", f"subjectAltName={host}", "-addext", "basicConstraints=CA:FALSE"]
        self._create_certificate(name, subject, *signing_options, *extensions)
        pem = self.directory / f"{name}.pem"
        encryption_options = ["-aes256", "-passout", f"pass:{password}"] if password else []
        key = run(["openssl", "pkey", "-in", pem.with_suffix(".key"), *encryption_options])
        pem.write_text(f"{key}\n{pem.with_suffix('.crt').read_text()}")
        self.workspace.chown_to_server_account(pem)
        return pem

    def start_mongodb(self, *arguments: str, host: str = "IP:127.0.0.1") -> MongoDB:
        """Starts a standalone that requires TLS, with a URI that trusts this authority."""
        deployment = MongoDB.standalone(
            self.workspace,
            "--tlsMode=requireTLS",
            f"--tlsCertificateKeyFile={self.issue_certificate('/O=Servers/CN=mongod', host)}",
            f"--tlsCAFile={self.certificate}",
            "--tlsAllowConnectionsWithoutCertificates",
            *arguments,
        )
        deployment.uri += f"?tls=true&tlsCAFile={self.certificate}"
        return deployment


def start_secured_mongodb(authority: CertificateAuthority) -> MongoDB:
    """A standalone that requires TLS and authentication; its client authenticates as root."""
    deployment = authority.start_mongodb("--auth")
    deployment.connect().admin.command("createUser", "root", pwd="root", roles=["root"])
    deployment.client = deployment.connect(username="root", password="root")
    return deployment
