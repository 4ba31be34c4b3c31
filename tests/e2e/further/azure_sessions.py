import io

import requests
from langchain_azure_dynamic_sessions import SessionsBashTool

from .base import CONTENT, EXIT_CODE, OUTPUT, Driver


class AzureSessions(Driver):
    kind = "azure-sessions"
    refusal = requests.HTTPError
    account = {"accept_gaps": ["network"]}
    records_exit_code = False
    directory = ""

    def __init__(self, url, token):
        endpoint = f"{url}/providers/azure-sessions"
        self.tool = SessionsBashTool(pool_management_endpoint=endpoint, access_token_provider=lambda: token)

    def run(self, _, line):
        reply = self.tool.execute(line)
        return int(reply["status"]), reply["result"]["stdout"] + reply["result"].get("stderr", "")

    def write(self, _, path, text):
        self.tool.upload_file(data=io.BytesIO(text.encode()), remote_file_path=path)

    def read(self, _, path):
        return self.tool.download_file(remote_file_path=path).read().decode()

    @staticmethod
    def answer(request, _):
        if request.method == "GET":
            return 200, CONTENT.encode(), "application/octet-stream"
        return {"status": str(EXIT_CODE), "result": {"stdout": OUTPUT}, "name": "note", "sizeInBytes": 4}
