//! `sandgate audit report` and `export`.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use futures_util::TryStreamExt;
use http::Method;
use serde::Deserialize;
use serde_json::Value;

use super::Filter;
use crate::cli::api::Api;
use crate::cli::{Common, print, progress};

#[derive(Deserialize)]
struct Report {
    tables: Vec<Table>,
}

#[derive(Deserialize)]
struct Table {
    name: String,
    title: String,
    note: String,
    columns: Vec<String>,
    rows: Vec<Vec<Value>>,
}

pub async fn report(
    common: &Common,
    name: &str,
    format: Option<String>,
    out: Option<PathBuf>,
    filter: &Filter,
) -> anyhow::Result<()> {
    let by_extension = out.as_ref().and_then(|file| Some(file.extension()?.to_str()?.to_owned()));
    let format = format.or(by_extension).map(|format| format.to_lowercase()).filter(|format| format != "table");
    ensure!(
        format.as_ref().map_or(out.is_none(), |format| ["json", "csv", "html"].contains(&format.as_str())),
        "--out takes a .html, .csv or .json file, or one of those as --format"
    );
    let path = format!("/v1/audit/reports/{name}.{}{}", format.as_deref().unwrap_or("json"), filter.query());
    let api = Api::open(common).await?;
    if format.is_some() {
        return save(&api, &path, out).await;
    }
    for Table { name, title, note, columns, rows } in api.get::<Report>(&path).await?.tables {
        // Scripts read `agent` from every row of the access review.
        let fixed = [("table".to_owned(), name.clone().into())]
            .into_iter()
            .chain((name == "people").then(|| ("agent".into(), Value::Null)));
        let object = |row| columns.iter().cloned().zip(row).chain(fixed.clone()).collect();
        let rows: Vec<Value> = rows.into_iter().map(object).collect();
        let names: Vec<_> = columns.iter().map(|column| (column.to_uppercase(), format!("/{column}"))).collect();
        if !common.json {
            print::line(format_args!("{}. {}\n", print::plain(&title), print::plain(&note)));
        }
        print::list(
            common.json,
            &rows,
            &names.iter().map(|(heading, at)| (heading.as_str(), at.as_str())).collect::<Vec<_>>(),
        );
        if !common.json {
            print::line("");
        }
    }
    Ok(())
}

/// A file appears only once it is whole.
pub async fn save(api: &Api, path: &str, out: Option<PathBuf>) -> anyhow::Result<()> {
    let Some(out) = out else { return copy(api, path, &mut std::io::stdout()).await };
    let cannot = || format!("cannot write {}", out.display());
    let mut file = tempfile::NamedTempFile::new_in(out.parent().unwrap_or(Path::new("."))).with_context(cannot)?;
    copy(api, path, &mut file).await?;
    file.persist(&out).map(drop).with_context(cannot)
}

async fn copy(api: &Api, path: &str, to: &mut impl Write) -> anyhow::Result<()> {
    let mut chunks = api.stream(Method::GET, path, &()).await?.into_data_stream();
    while let Some(chunk) = chunks.try_next().await.context("the export broke off")? {
        progress::received(chunk.len());
        match progress::without_line(|| to.write_all(&chunk)) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(141),
            written => written?,
        }
    }
    Ok(to.flush()?)
}
