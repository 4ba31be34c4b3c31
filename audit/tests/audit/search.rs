use std::sync::Arc;
use std::time::Duration;

use chrono::{Days, Timelike, Utc};
use sandgate_audit::{Call, DecisionRecord, Feed, Filter, Outcome, Scope, State, count, count_as_enforced, query};
use sandgate_policies::{Agent, Question, Verdict, WouldBe};
use sandgate_store::testing::on_both;

use crate::{record, write};

#[tokio::test]
async fn each_filter_finds_its_call_and_no_other() {
    on_both(async |store| {
        let agent = Agent { groups: ["ci".into(), "ops".into()].into(), ..Agent::default() };
        let odd = DecisionRecord {
            time: Utc::now() - Days::new(45),
            person: Some("ann".into()),
            sandbox: Some("s2".into()),
            policies: vec!["first".into(), "no-rm".into()],
            hosts: vec!["a.test".into(), "b.test".into()],
            question: Some(Question::new(Arc::new(agent), Vec::new())),
            ..DecisionRecord::new("spiffe://test/b", "modal", "connect", "Say \"100%\" to the agent\\".into())
        };
        let alike =
            |_| DecisionRecord { policies: vec!["no-rm-2".into()], hosts: vec!["bb.test".into()], ..record("ls") };
        write(&store, (0..5).map(alike).chain([odd.clone()])).await;

        let (any, text) = (Filter::default, |text: &str| Some(text.to_owned()));
        for filter in [
            Filter { id: Some(odd.id), ..any() },
            Filter { agent: text("spiffe://test/b"), ..any() },
            Filter { group: text("ops"), ..any() },
            Filter { person: text("ann"), ..any() },
            Filter { provider: text("modal"), ..any() },
            Filter { sandbox: text("s2"), ..any() },
            Filter { action: text("connect"), ..any() },
            Filter { decision: Some(Verdict::Deny), ..any() },
            Filter { rule: text("no-rm"), ..any() },
            Filter { host: text("B.test:443"), ..any() },
            Filter { text: text("say \"100%"), ..any() },
            // Every stored body has this word as a key.
            Filter { text: text("AGENT"), ..any() },
            Filter { until: Some(Utc::now() - Days::new(1)), ..any() },
        ] {
            let found: Vec<_> =
                query(&store, &filter, 2).await.unwrap().into_iter().map(|call| call.record.id).collect();
            assert_eq!(found, [odd.id], "{filter:?}");
            let counts = count(&store, &filter, sandgate_audit::Steps { seconds: 60, utc_offset: 0 }).await.unwrap();
            assert!(
                matches!(&counts[..], [one] if one.calls == 1 && one.hosts == odd.hosts && one.rules == odd.policies),
                "{counts:?}"
            );
        }
        assert!(query(&store, &Filter { rule: text("a\0'"), text: text("\0"), ..any() }, 1).await.unwrap().is_empty());
    })
    .await;
}

#[tokio::test]
async fn a_call_whose_gateway_is_gone_has_an_unknown_outcome() {
    on_both(async |store| {
        let log = write(&store, [record("sleep")]).await;
        let state = async || query(&store, &Filter::default(), 1).await.unwrap()[0].state;
        assert_eq!(state().await, State::Running);
        log.notary().leave().await.unwrap();
        assert_eq!(state().await, State::Unknown);
    })
    .await;
}

#[tokio::test]
async fn the_feed_repeats_a_batch_until_it_is_delivered() {
    on_both(async |store| {
        let call = record("a");
        let log = write(&store, [call.clone()]).await;
        let [feed, other] = [(); 2].map(|()| Feed::new(store.clone(), Duration::from_secs(60)));
        let states = |calls: &[Call]| calls.iter().map(|call| (call.record.id, call.state)).collect::<Vec<_>>();
        for delivered in [false, true] {
            let batch = feed.take().await.unwrap().unwrap();
            assert_eq!(states(&batch.calls), [(call.id, State::Running)]);
            assert!(other.take().await.unwrap().is_none(), "another replica must not get it meanwhile");
            feed.settle(batch, delivered).await.unwrap();
        }
        assert!(feed.take().await.unwrap().is_none());
        log.outcome(call.id, Outcome::default());
        log.flush().await.unwrap();
        assert_eq!(states(&feed.take().await.unwrap().unwrap().calls), [(call.id, State::Ended)]);
    })
    .await;
}

#[tokio::test]
async fn pages_of_a_term_miss_no_call_and_repeat_none() {
    on_both(async |store| {
        let start = Utc::now().with_nanosecond(0).unwrap();
        let call = |n: u64| DecisionRecord {
            time: start + Duration::from_millis(3 * n),
            hosts: vec![format!("{}.test", n % 2)],
            ..record("ls")
        };
        // Two writers, so that slots are noted twice.
        let calls: Vec<_> = (0..40).map(call).collect();
        for half in [0, 1] {
            write(&store, calls.chunks(2).skip(half).step_by(2).flatten().cloned()).await;
        }
        for oldest_first in [true, false] {
            let (since, until) = (Some(calls[3].time), Some(calls[37].time));
            let mut filter = Filter { host: Some("1.test".into()), since, until, oldest_first, ..Filter::default() };
            let mut found = Vec::new();
            while let page @ [.., last] = &query(&store, &filter, 3).await.unwrap()[..] {
                found.extend(page.iter().map(|call| call.record.id));
                filter.before = Some((last.record.time, last.record.id));
            }
            if !oldest_first {
                found.reverse();
            }
            assert_eq!(found, calls[3..37].iter().step_by(2).map(|call| call.id).collect::<Vec<_>>());
        }
    })
    .await;
}

#[tokio::test]
async fn a_scope_pages_through_exactly_what_it_covers() {
    on_both(async |store| {
        let agents =
            ["", "a/1", "a/own", "a/in/1", "a/in/back", "a/in/deep/1", "a0", "ab/1", "b/'1", "c/1", "many/7/1"];
        let id = |path: &str| if path.is_empty() { String::new() } else { format!("spiffe://test/{path}") };
        write(&store, (0..3).flat_map(|_| agents).map(|path| DecisionRecord { agent: id(path), ..record(path) })).await;

        let entries = [
            ("a/*", true),
            ("a/own", false),
            ("a/in/*", false),
            ("a/in/back", true),
            ("a/in/deep/*", true),
            ("b/'1", true),
            ("c/*", false),
        ];
        let entries = entries.map(|(path, is_in)| (id(path), is_in));
        let entries = entries.into_iter().chain((0..1_200).map(|n| (id(&format!("many/{n}/*")), true)));
        for (others, expected) in [
            (false, &["a/1", "a/in/back", "a/in/deep/1", "b/'1", "many/7/1"][..]),
            (true, &["", "a/1", "a/in/back", "a/in/deep/1", "a0", "ab/1", "b/'1", "many/7/1"]),
        ] {
            let scope = Arc::new(Scope::new(others, entries.clone().collect()));
            assert_eq!(agents.into_iter().filter(|path| scope.covers(&id(path))).collect::<Vec<_>>(), expected);
            let (mut filter, mut found) =
                (Filter { scope: Some(scope), oldest_first: true, ..Filter::default() }, Vec::new());
            let counts = count(&store, &filter, sandgate_audit::Steps { seconds: 60, utc_offset: 0 }).await.unwrap();
            assert_eq!(counts.iter().map(|count| count.calls).sum::<u64>(), 3 * expected.len() as u64);
            while let page @ [.., last] = query(&store, &filter, expected.len() as u32).await.unwrap().as_slice() {
                found.push(page.iter().map(|call| call.record.summary.clone()).collect::<Vec<_>>());
                filter.before = Some((last.record.time, last.record.id));
            }
            assert_eq!(found, [expected; 3]);
        }
    })
    .await;
}

#[tokio::test]
async fn what_would_have_been_refused_is_found_and_counted_by_its_own_rules() {
    on_both(async |store| {
        let would = |rule: &str| {
            let would_be = Some(WouldBe { decision: Verdict::Ask, policies: vec![rule.into()] });
            DecisionRecord { would_be, policies: vec!["sandgate.observe-mode".into()], ..record(rule) }
        };
        let posing = DecisionRecord { network: Some(serde_json::json!({"would_be": "x"})), ..record("posing") };
        write(&store, [would("one"), would("two"), would("two"), posing, record("plain")]).await;

        let filter = Filter { would_refuse: true, ..Filter::default() };
        assert_eq!(query(&store, &filter, 10).await.unwrap().len(), 3);
        let counts = count_as_enforced(
            &store,
            &Filter { rule: Some("two".into()), ..filter },
            sandgate_audit::Steps { seconds: 1 << 32, utc_offset: 0 },
        )
        .await;
        let counts: Vec<_> =
            counts.unwrap().into_iter().map(|count| (count.decision, count.rules, count.calls)).collect();
        assert_eq!(counts, [(Verdict::Ask, vec!["two".to_owned()], 2)]);
    })
    .await;
}
