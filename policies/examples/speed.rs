//! Measures what a decision costs, and how that grows: `cargo run --release --example speed`.

use std::error::Error;
use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sandgate_policies::{Agent, Exec, Operation, PolicySet, Question, Sources};

const LINE: &str = "cd /work && grep -rn needle src | head -20 > /tmp/found";

/// A name, how the line starts, and its nth part.
type Shape = (&'static str, &'static str, fn(usize) -> String);

fn main() -> Result<(), Box<dyn Error>> {
    let packs = PolicySet::default_packs()?;
    for line in ["ls -la", LINE] {
        let [cost] = medians([(&packs, line)], 200);
        println!("{cost:>10.1?}  default packs: {line}");
    }

    let started = Instant::now();
    let many = per_agent(10_000)?;
    println!("{:>10.1?}  loading 10,000 per-agent rules", started.elapsed());
    let [few, many] = medians([(&per_agent(10)?, LINE), (&many, LINE)], 200);
    println!("{:>9.2}x  10,000 per-agent rules against 10 ({many:.1?}, {few:.1?})", many.div_duration_f64(few));

    println!("\nA line of 256 KiB against one of 32 KiB (linear is 8x):");
    let shapes: [Shape; 7] = [
        ("here-document", "cat > x <<E\n", |n| format!("line {n} of the file's (text\n")),
        ("arguments", "echo ", |n| format!("word{n} ")),
        ("files", "cat ", |n| format!("src/file{n} ")),
        ("commands", "", |n| format!("echo {n}; ")),
        ("pipeline", "a", |n| format!(" | sed {n}d")),
        ("assignments", "", |n| format!("v={n}; ")),
        ("too deep", "", |_| "$(".into()),
    ];
    for (name, start, part) in shapes {
        // A longer line would be refused for its number of words.
        let [short, long] = [32 << 10, 256 << 10].map(|size| {
            let mut line = start.to_owned();
            (0..).map(part).try_for_each(|part| (line.len() < size).then(|| line.push_str(&part)));
            line
        });
        let verdict = packs.decide(&question(&long)).verdict;
        let [short, long] = medians([(&packs, &short), (&packs, &long)], 1);
        println!("{:>9.1}x  {name} ({long:.1?}, {verdict})", long.div_duration_f64(short));
    }
    Ok(())
}

/// The default packs, and one forbid for each of `count` agents.
fn per_agent(count: usize) -> Result<PolicySet, Box<dyn Error>> {
    let rule = |n| {
        format!(
            r#"@id("agent-{n}") forbid (principal == Agent::"spiffe://example.com/{n}", action == Action::"exec", resource)
            when {{ context.program == "tool-{n}" }};"#
        )
    };
    let files = [("agents.cedar", (0..count).map(rule).collect()), ("packs.toml", "packs = ['default']".to_owned())];
    Ok(PolicySet::from_sources(Sources::from_files(files)?)?)
}

fn question(line: &str) -> Question {
    let agent = Agent { id: "spiffe://example.com/7".into(), ..Agent::default() };
    Question::new(Arc::new(agent), vec![Operation::Exec(Exec::line(line))])
}

/// The median time for one decision of each case. The cases take turns, so that they share any noise.
fn medians<const N: usize>(cases: [(&PolicySet, &str); N], batch: u32) -> [Duration; N] {
    let mut rounds = [const { Vec::new() }; N];
    for _ in 0..if batch == 1 { 5 } else { 51 } {
        for (times, (set, line)) in rounds.iter_mut().zip(cases) {
            let (question, started) = (question(line), Instant::now());
            (0..batch).for_each(|_| drop(black_box(set.decide(&question))));
            times.push(started.elapsed() / batch);
        }
    }
    rounds.map(|mut times| {
        times.sort();
        times.get(times.len() / 2).copied().unwrap_or_default()
    })
}
