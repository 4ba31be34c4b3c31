#![allow(clippy::unwrap_used, clippy::indexing_slicing)]

mod history;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use sandgate_policies::Sandbox;
use sandgate_registry::{Error, NameClaim, NotAdmitted, Profile, Registry, SandboxDetails, Status};
use sandgate_store::testing::on_both;

const ID: &str = "spiffe://corp.test/ns/ci/a";

fn owned_by(owner: &str) -> Profile {
    Profile { owner: owner.into(), ..Profile::default() }
}

fn sandbox(owner: &str) -> SandboxDetails {
    SandboxDetails {
        sandbox: Arc::new(Sandbox { id: "s1".into(), owner: owner.into(), ..Sandbox::default() }),
        ..Default::default()
    }
}

#[tokio::test]
async fn a_suspension_through_one_replica_cuts_the_agent_off_on_another() {
    on_both(async |store| {
        let one = Registry::load(store.clone()).await.unwrap();
        one.save_agent(ID, &owned_by("team"), None).await.unwrap();
        let other = Registry::load(store).await.unwrap();
        let following = tokio::spawn(other.clone().follow());
        let admitted = other.admit(ID, Utc::now()).unwrap();

        one.save_agent(ID, &owned_by("team"), Some(Status::Suspended)).await.unwrap();
        tokio::time::timeout(Duration::from_secs(30), admitted.cut.cancelled()).await.unwrap();
        assert_eq!(other.admit(ID, Utc::now()).err(), Some(NotAdmitted::Suspended));
        assert_eq!(one.save_agent(ID, &owned_by("new"), None).await.unwrap().status, Status::Suspended);
        following.abort();
    })
    .await;
}

#[tokio::test]
async fn the_nearest_entry_speaks_for_an_id() {
    on_both(async |store| {
        let registry = Registry::load(store).await.unwrap();
        let owner = |id| registry.admit(id, Utc::now()).map(|admitted| admitted.agent.owner.clone());
        assert_eq!(owner(ID), Err(NotAdmitted::Unregistered));
        registry.note_pending(ID).await.unwrap();
        registry.catch_up().await.unwrap();
        assert_eq!((registry.agent(ID).unwrap().status, owner(ID)), (Status::Pending, Err(NotAdmitted::Unregistered)));

        for (entry, name) in [("spiffe://corp.test/ns/*", "all"), ("spiffe://corp.test/ns/ci/*", "ci"), (ID, "own")] {
            registry.save_agent(entry, &owned_by(name), None).await.unwrap();
            assert_eq!(owner(ID).unwrap(), name);
        }
        assert_eq!(owner("spiffe://corp.test/ns/cix/a").unwrap(), "all");
        assert_eq!(owner("spiffe://corp.test/ns"), Err(NotAdmitted::Unregistered));
    })
    .await;
}

#[tokio::test]
async fn a_registration_expires_and_visits_are_kept() {
    on_both(async |store| {
        let (registry, now) = (Registry::load(store.clone()).await.unwrap(), Utc::now());
        let end = now + Duration::from_secs(600);
        registry.save_agent(ID, &Profile { expires: Some(end), ..owned_by("team") }, None).await.unwrap();
        assert!(registry.admit(ID, now).is_ok());
        assert_eq!(registry.admit(ID, end).err(), Some(NotAdmitted::Expired));

        registry.save_visits().await.unwrap();
        let last_seen = Registry::load(store).await.unwrap().agent(ID).unwrap().last_seen;
        assert_eq!(last_seen.unwrap().timestamp_micros(), now.timestamp_micros());
    })
    .await;
}

#[tokio::test]
async fn a_sandbox_keeps_its_first_owner_and_every_edit() {
    on_both(async |store| {
        let (one, other) = (Registry::load(store.clone()).await.unwrap(), Registry::load(store.clone()).await.unwrap());
        let record = one.add_sandbox("e2b", &sandbox("first"), b"", None).await.unwrap();
        assert_eq!(
            other.add_sandbox("e2b", &sandbox("second"), b"", None).await.unwrap().details.sandbox.owner,
            "first"
        );

        for (registry, byte) in [(&one, 1), (&other, 2)] {
            registry
                .edit_sandbox::<Error>(&record, |record| {
                    record.sealed.push(byte);
                    Ok(())
                })
                .await
                .unwrap();
        }
        let restarted = Registry::load(store).await.unwrap();
        assert_eq!(restarted.live_sandbox("e2b", "s1").unwrap().sealed, [1, 2]);
        assert_eq!(restarted.fetch_sandbox("e2b", "s1\0").await.unwrap(), None);
    })
    .await;
}

#[tokio::test]
async fn a_name_belongs_to_whoever_noted_it_first() {
    on_both(async |store| {
        let registry = Registry::load(store).await.unwrap();
        let note = |owner: &str, value: &str| NameClaim { owner: owner.into(), value: value.into() };
        for (owner, value, kept) in [("a", "1", true), ("a", "2", true), ("b", "3", false)] {
            assert_eq!(registry.claim_name("e2b", "snapshot", &note(owner, value)).await.unwrap(), kept);
        }
        assert_eq!(registry.lookup_name("e2b", "snapshot").await.unwrap(), Some(note("a", "2")));
    })
    .await;
}
