import { SandboxAgent } from "sandbox-agent";
import { serve } from "./serve.js";

const { SANDGATE_URL, SANDGATE_TOKEN: token } = process.env;
const baseUrl = `${SANDGATE_URL}/providers/sandbox-agent`;
const box = await SandboxAgent.connect({ baseUrl, token, skipHealthCheck: true });

await serve({
  async run(line) {
    const { exitCode, stdout, stderr } = await box.runProcess({ command: "sh", args: ["-c", line] });
    return [exitCode, stdout + stderr];
  },
  write: (path, text) => box.writeFsFile({ path }, text),
  read: async (path) => new TextDecoder().decode(await box.readFsFile({ path })),
});
