//! The record of who came in, who was turned away, and which roles applied.
//!
//! None of these waits for the store, so that a token or a certificate still gets in when it is failing.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandgate_audit::DecisionRecord;
use sandgate_policies::Verdict;

use crate::admin::Administrator;
use crate::state::{ADMINISTRATION, Records};

pub const SIGN_IN: &str = "signIn";

pub struct Journal {
    records: Arc<Records>,
    /// A token or certificate comes with every request.
    sign_ins: Recent,
    failures: Recent,
    /// The console asks again every few seconds.
    refused_reads: Recent,
    /// What was last recorded of the roles, and why a newer text was refused.
    roles: Mutex<(String, Option<String>)>,
}

/// What is on record already.
struct Recent {
    seen: Mutex<HashMap<String, Instant>>,
    window: Duration,
    most: usize,
}

impl Journal {
    pub fn new(records: Arc<Records>) -> Self {
        let recent = |seconds, most| Recent { seen: Mutex::default(), window: Duration::from_secs(seconds), most };
        Self {
            records,
            sign_ins: recent(3600, 10_000),
            failures: recent(60, 100),
            refused_reads: recent(60, 10_000),
            roles: Mutex::default(),
        }
    }

    pub fn session_began(&self, person: &Administrator, which: &str, from: IpAddr) {
        let _ = self.records.note(person.allowed(SIGN_IN, "", format!("{which}, from {from}")));
    }

    pub fn credential_used(&self, person: &Administrator, how: &str, from: IpAddr) {
        let key = format!("{:?}", (&person.name, &person.groups, how, from));
        self.once(&self.sign_ins, key, || person.allowed(SIGN_IN, "", format!("by {how}, from {from}")));
    }

    /// Anybody can cause these, so there are at most 100 a minute.
    pub fn sign_in_failed(&self, from: IpAddr, why: &str) {
        if !self.failures.is_full() {
            let blank = || DecisionRecord::new("", ADMINISTRATION, SIGN_IN, format!("from {from}"));
            self.once(&self.failures, from.to_string(), || DecisionRecord { reason: Some(why.into()), ..blank() });
        }
    }

    pub fn read_refused(&self, record: DecisionRecord) {
        self.once(&self.refused_reads, format!("{:?} {:.300}", record.person, record.summary), || record);
    }

    /// `refusal` is why a newer text of the roles is not in force.
    pub fn roles_are(&self, roles: String, refusal: Option<String>) {
        let (mut last, blank) =
            (self.roles.lock(), |summary| DecisionRecord::new("", ADMINISTRATION, "loadRoles", summary));
        if last.0 != roles
            && self.records.note(DecisionRecord { decision: Verdict::Allow, ..blank(roles.clone()) }).is_ok()
        {
            last.0 = roles;
        }
        let refused = DecisionRecord { reason: refusal.clone(), ..blank("the last good roles stay".into()) };
        if refusal.is_none() || (last.1 != refusal && self.records.note(refused).is_ok()) {
            last.1 = refusal;
        }
    }

    fn once(&self, recent: &Recent, key: String, record: impl FnOnce() -> DecisionRecord) {
        let is_known = recent.seen.lock().get(&key).is_some_and(|at| at.elapsed() < recent.window);
        if !is_known && self.records.note(record()).is_ok() && !recent.is_full() {
            recent.seen.lock().insert(key, Instant::now());
        }
    }
}

impl Recent {
    fn is_full(&self) -> bool {
        let mut seen = self.seen.lock();
        if seen.len() >= self.most {
            seen.retain(|_, at| at.elapsed() < self.window);
        }
        seen.len() >= self.most
    }
}
