//! The console's files, which are built into the binary. They hold no data, so they need no sign-in.

use axum::Router;
use axum::routing::get;

/// Only the console's own files run, and no string can become markup or script.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => { [$(($name, include_str!(concat!("../../console/", $name)))),*] };
}

pub fn routes() -> Router {
    let files = files![
        "index.html",
        "console.css",
        "icon.svg",
        "activity.js",
        "api.js",
        "calls.js",
        "charts.js",
        "dom.js",
        "draft.js",
        "main.js",
        "paged.js",
        "period.js",
        "session.js",
        "steady.js",
        "views/agent-controls.js",
        "views/agent.js",
        "views/agents.js",
        "views/alerts.js",
        "views/approvals.js",
        "views/audit.js",
        "views/overview.js",
        "views/playground.js",
        "views/policies.js",
        "views/reports.js",
        "views/sandbox.js",
        "views/sandboxes.js",
        "views/terminal.js",
    ];
    files.into_iter().fold(Router::new(), |router, (name, text)| {
        let content_type = match name.rsplit('.').next() {
            Some("html") => "text/html; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/javascript; charset=utf-8",
        };
        let path = if name == "index.html" { "/".to_owned() } else { format!("/console/{name}") };
        router.route(&path, get(([("content-type", content_type), ("content-security-policy", POLICY)], text)))
    })
}
