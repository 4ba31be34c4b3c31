// Uses each tool through the official MCP client, and prints what it gave.
const { env } = process;
// The first generation of the client begins with a handshake. The second can be held to one revision.
const modules = env.REVISION
  ? ["client", "client/stdio"]
  : ["sdk/client/index.js", "sdk/client/stdio.js", "sdk/client/streamableHttp.js"];
const loaded = await Promise.all(modules.map((name) => import(`@modelcontextprotocol/${name}`)));
const { Client, StdioClientTransport, StreamableHTTPClientTransport } = Object.assign({}, ...loaded);

const client = new Client({ name: "tests", version: "1" }, env.REVISION ? { versionNegotiation: { mode: { pin: env.REVISION } } } : {});
await client.connect(
  env.TRANSPORT === "stdio"
    ? new StdioClientTransport({ command: env.SANDGATE_BIN, args: ["mcp"], env })
    : new StreamableHTTPClientTransport(new URL(`${env.SANDGATE_URL}/mcp`), {
        requestInit: { headers: { authorization: `Bearer ${env.SANDGATE_TOKEN}` } },
      }),
);

async function call(name, values) {
  const { content, isError } = await client.callTool({ name, arguments: values });
  return isError ? { error: content[0].text } : content[0].text;
}

const { sandbox } = JSON.parse(await call("create_sandbox", { provider: env.PROVIDER, ttl_seconds: 120 }));
console.log(
  JSON.stringify({
    sandbox,
    tools: (await client.listTools()).tools.map((tool) => tool.name),
    write: await call("write_file", { sandbox, path: "/tmp/note", content: "é\n" }),
    read: await call("read_file", { sandbox, path: "/tmp/note" }),
    exec: JSON.parse(await call("exec", { sandbox, command: "cat /tmp/note; echo oh >&2; exit 3" })),
    long: JSON.parse(await call("exec", { sandbox, command: "head -c 100010 /dev/zero | tr '\\0' a" })).stdout.slice(99999),
    refused: await call("exec", { sandbox, command: "cat ~/.ssh/id_rsa" }),
    tried: JSON.parse(await call("check_command", { sandbox, command: "cat ~/.ssh/id_rsa" })),
    rights: JSON.parse(await call("list_rights", {})),
    mistyped: await call("exec", { sandbox, cmd: "true" }),
    deleted: await call("delete_sandbox", { sandbox }),
  }),
);
await client.close();
