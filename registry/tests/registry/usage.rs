use chrono::Utc;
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
