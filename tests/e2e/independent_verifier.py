"""Verifies an export from what docs/audit.md says, with nothing of Sandgate's. Usage: FILE PUBLIC-KEY"""

import hashlib
import json
import sys

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey


def verify(path, public_key):
    """Returns how many records a checkpoint proves."""
    key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
    heads, signed, proved, digest, line = {}, {}, {}, hashlib.sha256(), {}
    erased = {}
    with open(path, "rb") as file:
        for raw in file:
            line = json.loads(raw)
            if line["type"] == "checkpoint":
                text = "sandgate-checkpoint-v1\n{chain}\n{month}\n{seq}\n{hash}\n{time}".format(**line)
                key.verify(bytes.fromhex(line["signature"]), text.encode())
                heads.setdefault(line["chain"], (0, "00" * 32))
                if line["seq"]:
                    signed[line["chain"], line["seq"]] = line["hash"]
            elif line["type"] == "notice":
                key.verify(bytes.fromhex(line["signature"]), f"sandgate-notice-v1\n{line['body']}".encode())
                if (said := json.loads(line["body"]))["kind"] == "erased":
                    erased[said["chain"], said["seq"], said["previous"], said["sha256"]] = said["hash"]
            elif line["type"] == "record":
                chain, (length, head) = line["chain"], heads[line["chain"]]
                text = f"sandgate-audit-v1\n{chain}\n{length + 1}\n{head}\n{line['body']}"
                vouched = erased.get((chain, length + 1, head, hashlib.sha256(line["body"].encode()).hexdigest()))
                heads[chain] = seq, head = length + 1, vouched or hashlib.sha256(text.encode()).hexdigest()
                assert (line["seq"], line["hash"]) == (seq, head), f"record {seq} of {chain} was changed"
                if (chain, seq) in signed:
                    assert signed.pop((chain, seq)) == head, f"{chain} is not what was signed at {seq}"
                    proved[chain] = seq
            elif line["type"] == "seal":
                key.verify(bytes.fromhex(line["signature"]), f"sandgate-export-v1\n{digest.hexdigest()}".encode())
            digest.update(raw)
    assert not signed, f"records are missing: {list(signed)}"
    assert line.get("type") == "seal", "the file is cut short"
    return sum(proved.values())


if __name__ == "__main__":
    print(verify(*sys.argv[1:]), "records are proved")
