//! How fast one core screens a stream for every built-in kind, in pieces of 32 KiB, by the processor time of its thread.
//!
//! `cargo run --release --package sandgate-scanner --example throughput -- FILE…` measures these files too.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rand::prelude::*;
use sandgate_scanner::{Kinds, Stream};

const SIZE: usize = 32 << 20;

fn main() -> std::io::Result<()> {
    let (mut rng, mut noise) = (StdRng::seed_from_u64(1), vec![0; SIZE]);
    rng.fill_bytes(&mut noise);
    let log = (0..SIZE / 100).map(|number| {
        let (id, time) = (rng.random::<u128>(), rng.random_range(0..900));
        format!("2030-01-31T09:00:00Z INFO request {id:032x} GET /api/v1/items/{number} 200 in {time} ms\n")
    });
    let log = log.collect::<String>().into_bytes();
    let wrapped =
        |bytes: &[u8]| bytes.chunks(57).map(|line| BASE64_STANDARD.encode(line) + "\n").collect::<String>().into();
    let mut texts: Vec<(String, Vec<u8>)> = vec![
        ("base64 of a log".into(), wrapped(&log)),
        ("base64 of random bytes".into(), wrapped(&noise)),
        ("a log".into(), log),
        ("random bytes".into(), noise),
    ];
    for path in std::env::args().skip(1) {
        texts.push((path.clone(), std::fs::read(path)?));
    }
    for (name, text) in texts {
        let mut findings = 0;
        let mut speeds = [0; 5].map(|_| {
            let (mut stream, began) = (Stream::new(Arc::default(), Kinds::ALL), seconds_used());
            findings = text.chunks(32 << 10).map(|piece| stream.push(piece, false).findings.len()).sum();
            text.len() as f64 / (seconds_used() - began) / 1e6
        });
        speeds.sort_by(f64::total_cmp);
        println!("{:6.0} MB/s (median of 5)  {findings:5} findings  {name}", speeds[2]);
    }
    Ok(())
}

fn seconds_used() -> f64 {
    let times = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    times.split(' ').next().and_then(|nanoseconds| nanoseconds.parse().ok()).unwrap_or(f64::NAN) / 1e9
}
