//! What is wrong with a policy directory, and where.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use miette::{GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, NamedSource, Report};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Policies could not be loaded. It displays as one line; [`Problem::render`] shows the source.
#[derive(Clone, Debug)]
pub struct LoadError {
    problems: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    pub file: String,
    pub line: Option<usize>,
    pub column: Option<usize>,
    pub message: String,
    pub help: Option<String>,
    #[serde(skip)]
    source: Option<(Arc<str>, Range<usize>)>,
}

/// One file's text, which problems point into.
pub(crate) struct File<'a> {
    pub name: &'a str,
    pub text: Arc<str>,
    line_starts: Vec<usize>,
}

impl LoadError {
    pub(crate) fn new(file: impl fmt::Display, message: impl fmt::Display) -> Self {
        Problem::new(file, message).into()
    }

    pub(crate) fn of(problems: Vec<Problem>) -> Self {
        Self { problems }
    }

    pub fn unless_empty(problems: Vec<Problem>) -> Result<(), Self> {
        if problems.is_empty() { Ok(()) } else { Err(Self { problems }) }
    }

    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }
}

impl From<Problem> for LoadError {
    fn from(problem: Problem) -> Self {
        Self { problems: vec![problem] }
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.problems.as_slice() {
            [] => Ok(()),
            [only] => write!(f, "{only}"),
            [first, rest @ ..] => write!(f, "{first} (and {} more: see `sandgate policy validate`)", rest.len()),
        }
    }
}

impl std::error::Error for LoadError {}

impl Problem {
    pub fn new(file: impl fmt::Display, message: impl fmt::Display) -> Self {
        Self {
            file: file.to_string(),
            line: None,
            column: None,
            message: message.to_string(),
            help: None,
            source: None,
        }
    }

    pub(crate) fn with_help(self, help: Option<String>) -> Self {
        Self { help, ..self }
    }

    /// The problem over several lines, with the offending text underlined.
    pub fn render(&self) -> String {
        let Some((text, span)) = &self.source else { return format!("{self}\n") };
        let mut diagnostic = MietteDiagnostic::new(&self.message).with_label(LabeledSpan::underline(span.clone()));
        diagnostic.help.clone_from(&self.help);
        let report = Report::new(diagnostic).with_source_code(NamedSource::new(&self.file, Arc::clone(text)));
        let handler = GraphicalReportHandler::new_themed(GraphicalTheme::none()).with_wrap_lines(false);
        let mut rendered = String::new();
        match handler.render_report(&mut rendered, report.as_ref()) {
            Ok(()) => rendered,
            Err(fmt::Error) => format!("{self}\n"),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file)?;
        if let (Some(line), Some(column)) = (self.line, self.column) {
            write!(f, ":{line}:{column}")?;
        }
        write!(f, ": {}", self.message)?;
        if let Some(help) = &self.help {
            write!(f, "; {help}")?;
        }
        Ok(())
    }
}

impl<'a> File<'a> {
    pub fn new(name: &'a str, text: &str) -> Self {
        let line_starts = std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Self { name, text: text.into(), line_starts }
    }

    pub fn line_of(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset)
    }

    pub fn problem(&self, span: Range<usize>, message: impl fmt::Display) -> Problem {
        let line = self.line_of(span.start);
        let before = self.line_starts.get(line - 1).and_then(|&start| self.text.get(start..span.start));
        Problem {
            line: Some(line),
            column: Some(before.map_or(1, |before| before.chars().count() + 1)),
            source: Some((Arc::clone(&self.text), span)),
            ..Problem::new(self.name, message)
        }
    }

    pub fn toml<T: DeserializeOwned>(&self) -> Result<T, LoadError> {
        self.toml_like(None)
    }

    /// A file of another shape is refused with `example`.
    pub fn toml_like<T: DeserializeOwned>(&self, example: Option<&str>) -> Result<T, LoadError> {
        toml::from_str(&self.text).map_err(|error| {
            let problem = self.problem(error.span().unwrap_or(0..0), error.message());
            self.blame_typography(problem.with_help(example.map(str::to_owned))).into()
        })
    }

    /// A parser's own advice makes no sense when the cause is what a word processor did to the line.
    pub fn blame_typography(&self, problem: Problem) -> Problem {
        let line = problem.line.and_then(|line| self.text.lines().nth(line - 1)).unwrap_or_default();
        let help = line.chars().find_map(|letter| match letter {
            '“' | '”' | '„' | '‘' | '’' => {
                Some(format!("the line has a curly quote, {letter}: write a straight \" in its place"))
            }
            _ if letter == '\u{200b}' || (letter.is_whitespace() && !letter.is_ascii()) => {
                Some(format!("the line has an unusual space, U+{:04X}: retype it", letter as u32))
            }
            _ => None,
        });
        Problem { help: help.or(problem.help), ..problem }
    }
}

/// Suggests the known name nearest to a mistyped one, or else lists a few.
pub(crate) fn did_you_mean<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let known: Vec<_> = known.into_iter().collect();
    let typed = typed.to_lowercase();
    let (distance, nearest) =
        known.iter().map(|name| (strsim::osa_distance(&typed, &name.to_lowercase()), name)).min()?;
    if distance <= 1 + typed.len() / 3 {
        return Some(format!("did you mean `{nearest}`?"));
    }
    (known.len() <= 24).then(|| format!("choose from: {}", known.join(", ")))
}
