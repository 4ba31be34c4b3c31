//! A line on the terminal that shows that a long command is at work. Output clears it first.

use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const TICK: Duration = Duration::from_millis(500);

/// Whether the line is on the screen.
static IS_SHOWN: Mutex<bool> = Mutex::new(false);
static BYTES: AtomicU64 = AtomicU64::new(0);

/// Runs `work`. It may keep its thread busy, so the line has a thread of its own.
pub async fn showing<T>(doing: &'static str, work: impl Future<Output = T>) -> T {
    if !std::io::stderr().is_terminal() {
        return work.await;
    }
    let ((running, ended), began) = (std::sync::mpsc::channel::<()>(), Instant::now());
    let ticker = std::thread::spawn(move || {
        while ended.recv_timeout(TICK) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
            let amount = match (sandgate_audit::rows_read(), BYTES.load(Relaxed)) {
                (0, 0) => String::new(),
                (0, bytes) => format!("{} KiB, ", bytes >> 10),
                (rows, _) => format!("{rows} records, "),
            };
            let mut is_shown = IS_SHOWN.lock();
            *is_shown = write!(std::io::stderr(), "\r{doing}: {amount}{} s\x1b[K", began.elapsed().as_secs()).is_ok();
        }
    });
    let done = work.await;
    drop(running);
    let _ = ticker.join();
    without_line(|| done)
}

/// Counts what came from another machine's gateway.
pub fn received(bytes: usize) {
    BYTES.fetch_add(bytes as u64, Relaxed);
}

pub fn without_line<T>(print: impl FnOnce() -> T) -> T {
    let mut is_shown = IS_SHOWN.lock();
    if std::mem::take(&mut *is_shown) {
        let _ = write!(std::io::stderr(), "\r\x1b[K");
    }
    print()
}
