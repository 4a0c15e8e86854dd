//! `source restore reapply|accept`: settling what this host's Port remembers as withdrawn and the store has lost.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use clap::Subcommand;
use cloudtaser_host::output::counted;
use cloudtaser_host::{note, say};
use cloudtaser_protocol::Label;
use cloudtaser_protocol::text::printable;
use cloudtaser_registry::{Lost, Memory, Stage, Withdrawal, Withdrawn};
use cloudtaser_store::Removal;
use jiff::Timestamp;

use super::access::Session;
use super::withdraw::{EndedLeases, RoleRemoval, removals_from};
use super::{Host, ports, with_next_step};
use crate::confirm::confirmed;

#[derive(Subcommand)]
pub enum Command {
    /// Withdraw it all again in the store, and finish any removal that was stopped
    Reapply {
        /// Only show what that is
        #[arg(long)]
        dry_run: bool,
    },
    /// Have the Ports serve what the restored store allows
    Accept {
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

/// What the store and the Port disagree on.
struct Differences {
    memory: Memory,
    clusters: BTreeSet<Label>,
    rows: Vec<Withdrawal>,
    sentences: Vec<String>,
}

pub async fn run(host: &Host, command: Command) -> Result<()> {
    ensure!(
        host.port_config()?.is_some(),
        "this host has no Port. Run it on the host of the Port whose status asks for it"
    );
    let memory = host.port_memory()?;
    let session = host.as_admin()?;
    let differences =
        Differences::find(&session, memory, matches!(command, Command::Reapply { .. })).await?;
    if differences.sentences.is_empty() {
        say!("The store has every withdrawal that this host's Port knows of.");
        return Ok(());
    }
    say!("The store lacks:");
    for sentence in &differences.sentences {
        say!("  {}", printable(sentence));
    }
    match command {
        Command::Reapply { dry_run: true } => return Ok(()),
        Command::Reapply { .. } => {
            differences.reapply(host, &session).await?;
            say!("\nThe store has them again.");
        }
        Command::Accept { yes } => {
            ensure!(
                yes || confirmed("give all that back")?,
                "nothing was changed. To go ahead without being asked, pass --yes"
            );
            differences.accept(&session).await?;
            say!("\nWithin 5 s the Ports serve what the store allows.");
        }
    }
    say!(
        "Another Port may remember more, so check on each host:\n  {}",
        host.command("status")
    );
    Ok(())
}

impl Differences {
    async fn find(session: &Session, memory: Memory, with_unfinished: bool) -> Result<Self> {
        let mirror = session.registry().mirror(memory).await?;
        let snapshot = mirror.snapshot();
        let mut found = Self {
            memory: mirror.memory().clone(),
            clusters: snapshot
                .lost
                .iter()
                .filter_map(Lost::cluster_record)
                .cloned()
                .collect(),
            rows: Vec::new(),
            sentences: snapshot.lost.iter().map(ToString::to_string).collect(),
        };
        for lost in snapshot.lost {
            if let Lost::Withdrawal(row) = lost {
                found.rows.push(row);
            }
        }
        if with_unfinished {
            found.sentences.extend(
                snapshot
                    .begun
                    .iter()
                    .map(|row| format!("the end of {}", row.what)),
            );
            found.rows.extend(snapshot.begun);
        }
        Ok(found)
    }

    async fn accept(&self, session: &Session) -> Result<()> {
        for name in &self.clusters {
            session
                .registry()
                .update_cluster(name, |record| {
                    self.memory.accept(name, record, Timestamp::now())
                })
                .await?;
        }
        Ok(session
            .registry()
            .set_stage(&self.rows, Stage::Lifted)
            .await?)
    }

    /// One that fails does not keep the others from being done.
    async fn reapply(&self, host: &Host, session: &Session) -> Result<()> {
        let mut outcomes = Vec::new();
        // A thief can write the registry, so nothing else holds until they are out.
        for row in &self.rows {
            if let Withdrawn::Port { key, stolen: true } = row.what {
                outcomes.push(ports::lock_out_thief(session, key).await);
            }
        }
        session
            .registry()
            .set_stage(&self.rows, Stage::Begun)
            .await?;
        for name in &self.clusters {
            let corrected = session
                .registry()
                .update_cluster(name, |record| self.memory.correct(name, record))
                .await;
            outcomes.push(corrected.map(drop).map_err(Into::into));
        }
        for row in &self.rows {
            outcomes.push(reapply_row(host, session, row).await);
        }
        let mut leases = EndedLeases::default();
        for (cluster, role) in
            BTreeSet::from_iter(self.rows.iter().filter_map(|row| row.what.role()))
        {
            let rows = removals_from(&self.rows, cluster, role);
            if !rows.is_empty() {
                let removed = RoleRemoval {
                    session,
                    cluster,
                    role,
                }
                .run(Removal::default(), &rows)
                .await;
                outcomes.push(removed.map(|removed| leases.add(removed.leases)));
            }
        }
        if leases.revoked > 0 {
            say!("\nRevoked {}.", counted(leases.revoked, "lease"));
        }
        outcomes.push(leases.check());

        let faults = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
        let count = faults.len();
        faults
            .into_iter()
            .for_each(|fault| note!("{:#}", with_next_step(fault)));
        ensure!(
            count == 0,
            "{} failed. Mend that, and run the command again",
            counted(count, "step")
        );
        Ok(())
    }
}

/// Workloads and paths are left to their role's turn.
async fn reapply_row(host: &Host, session: &Session, row: &Withdrawal) -> Result<()> {
    let Session { store, token, .. } = session;
    match &row.what {
        Withdrawn::Workload { .. } | Withdrawn::Path { .. } => return Ok(()),
        Withdrawn::Port { key, stolen } => {
            return ports::withdraw(host, session, *key, *stolen)
                .await
                .map(drop);
        }
        Withdrawn::Relay { .. } => {
            session
                .registry()
                .update_roster(|roster| row.what.take_from(roster))
                .await?
        }
        Withdrawn::Demands {
            cluster,
            role,
            demands,
        } => {
            session
                .locked(async || Ok(store.restore_demands(token, cluster, role, demands).await?))
                .await?;
        }
    }
    Ok(session
        .registry()
        .set_stage(std::slice::from_ref(row), Stage::Done)
        .await?)
}
