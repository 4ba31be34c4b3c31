// The admin API. The session is a cookie that scripts cannot read.

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export async function send(method, path, body, headers = {}) {
  // Another site cannot add this header, which is how the gateway tells our changes from forged ones.
  headers = { "Content-Type": "application/json", "X-Sandgate-Console": "1", ...headers };
  const reply = await fetch(path, { method, headers, body: body && JSON.stringify(body) }).catch(() => {
    throw new Problem(0, "The gateway cannot be reached.");
  });
  const answer = await reply.json().catch(() => ({}));
  if (reply.status === 401 && !path.startsWith("/auth/")) dispatchEvent(new Event("signed-out"));
  if (!reply.ok) throw new Problem(reply.status, answer.detail ?? reply.statusText);
  return answer;
}

/** A query string with its `?`, or nothing. Empty values are left out. */
export function query(values = {}) {
  const text = new URLSearchParams(Object.entries(values).filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

export const get = (path, values) => send("GET", path + query(values));
export const post = (path, body = {}) => send("POST", path, body);

/** A list's items, from as many pages as it takes to reach `most`. */
export async function list(path, values = {}, most = 10_000) {
  const items = [];
  let after;
  do {
    const page = await get(path, { ...values, after, limit: Math.min(1000, most - items.length) });
    items.push(...page.items);
    after = page.next;
  } while (after && items.length < most);
  return Object.assign(items, { more: Boolean(after) });
}

/** A report's table, with each row as an object. */
export function rowsOf(report, name) {
  const { columns, rows } = report.tables.find((table) => table.name === name);
  return rows.map((row) => Object.fromEntries(columns.map((column, at) => [column, row[at]])));
}
