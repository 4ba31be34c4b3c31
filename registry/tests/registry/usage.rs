use chrono::{DateTime, Utc};
use futures_util::future::try_join_all;
use sandgate_registry::{Bucket, Lease, Registry};
use sandgate_store::testing::on_both;

#[tokio::test]
async fn replicas_that_reserve_at_once_fill_a_quota_exactly_whatever_its_name() {
    on_both(async |store| {
        let replicas = [Registry::load(store.clone()).await.unwrap(), Registry::load(store).await.unwrap()];
        let odd = "é'); DELETE FROM usage; -- \\ $$";
        let bucket = |name: &str, limit| Bucket { name: name.into(), live_sandboxes: Some(limit), ..Bucket::default() };
        let (buckets, now) = ([bucket("wide", 9), bucket(odd, 7)], Utc::now());
        let lease = |n: usize| Lease { id: format!("{odd}{n}"), provider: odd.into(), hourly: 0.1, ..Lease::default() };
        let reserve = async |n: usize| replicas[n % 2].reserve(&buckets, &[lease(n)], now).await;
        let answers = try_join_all((0..30).map(reserve)).await.unwrap();
        let refused: Vec<_> = answers.into_iter().filter_map(Result::err).map(|over| over.bucket).collect();
        assert_eq!(refused, [odd; 23]);

        let held = replicas[0].lapsed_leases(now).await.unwrap();
        assert_eq!(held.iter().map(|it| (it.provider.as_str(), it.hourly)).collect::<Vec<_>>(), [(odd, 0.1); 7]);
        // A refusal by one bucket took nothing from the other.
        assert_eq!(replicas[1].reserve(&buckets[..1], &[lease(30), lease(31)], now).await.unwrap(), Ok(()));
    })
    .await;
}

#[tokio::test]
async fn a_budget_counts_only_its_own_period_and_says_when_the_next_begins() {
    on_both(async |store| {
        let registry = Registry::load(store).await.unwrap();
        let time = |text: &str| format!("2030-{text}:00:00Z").parse::<DateTime<Utc>>().unwrap();
        let reserve = async |bucket: &Bucket, id: &str, from, to| {
            let (started, ends) = (time(from).timestamp_micros(), time(to).timestamp_micros());
            let at_a_dollar_an_hour = [Lease { id: id.into(), hourly: 1.0, started, ends, ..Lease::default() }];
            registry.reserve(std::slice::from_ref(bucket), &at_a_dollar_an_hour, time(from)).await.unwrap()
        };
        reserve(&Bucket::default(), "past", "01-30T20", "01-31T03").await.unwrap();
        let daily = Bucket { usd_per_day: Some(5.0), ..Bucket::default() };
        let monthly = Bucket { usd_per_month: Some(8.0), ..Bucket::default() };
        let tomorrow = Err(Some(time("02-01T00")));
        for (bucket, to, expected) in [
            (&daily, "01-31T12", Ok(())),
            (&daily, "01-31T13", tomorrow),
            (&daily, "01-31T16", Err(None)),
            (&monthly, "01-31T11", Ok(())),
            (&monthly, "01-31T12", tomorrow),
        ] {
            assert_eq!(reserve(bucket, "new", "01-31T10", to).await.map_err(|over| over.retry_at), expected, "{to}");
        }
    })
    .await;
}

#[tokio::test]
async fn the_largest_sizes_are_refused_and_a_lease_that_has_ended_stays_so() {
    on_both(async |store| {
        let (registry, now) = (Registry::load(store).await.unwrap(), Utc::now());
        let bucket = [Bucket { cpus: Some(4), usd_per_day: Some(1.0), ..Bucket::default() }];
        let lease = Lease { sandbox: Some("s".into()), ends: i64::MAX, ..Lease::default() };
        let huge = [Lease { cpus: i64::MAX, ..Lease::default() }, Lease { hourly: f64::INFINITY, ..lease.clone() }];
        for lease in huge {
            assert_eq!(registry.reserve(&bucket, &[lease], now).await.unwrap().unwrap_err().retry_at, None);
        }
        let renew = async || registry.reserve(&bucket, std::slice::from_ref(&lease), now).await.unwrap().unwrap();
        renew().await;
        registry.end_usage("", "s").await.unwrap();
        renew().await;
        assert!(registry.lapsed_leases(DateTime::<Utc>::MAX_UTC).await.unwrap().is_empty());
    })
    .await;
}

#[tokio::test]
async fn a_lease_is_assigned_only_to_a_sandbox_that_is_new() {
    on_both(async |store| {
        let (registry, now) = (Registry::load(store).await.unwrap(), Utc::now());
        for (id, owner) in [("first", "a"), ("second", "b")] {
            let lease = Lease { id: id.into(), ..Lease::default() };
            registry.reserve(&[Bucket::default()], &[lease], now).await.unwrap().unwrap();
            registry.add_sandbox("e2b", &crate::sandbox(owner), owner.as_bytes(), Some(id)).await.unwrap();
        }
        let mut held: Vec<_> =
            registry.lapsed_leases(now).await.unwrap().into_iter().map(|it| (it.id, it.sandbox)).collect();
        held.sort();
        assert_eq!(held, [("first".into(), Some("s1".into())), ("second".into(), None)]);
    })
    .await;
}
