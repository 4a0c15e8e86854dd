//! `source restore reapply|accept`: settles what this host's Port remembers as withdrawn and the store has lost.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use clap::Subcommand;
use cloudtaser_host::output::counted;
use cloudtaser_host::{note, say};
use cloudtaser_protocol::Label;
use cloudtaser_protocol::text::printable;
use cloudtaser_registry::{
    ClusterRecord, Lost, RememberedWithdrawals, Stage, Withdrawal, Withdrawn,
};
use cloudtaser_store::Removal;
use jiff::Timestamp;

use super::access::Session;
use super::host::Host;
use super::leases::EndedLeases;
use super::ports;
use super::withdraw::{RoleRemoval, removals_from};
use crate::confirm::confirmed;
use crate::store_advice::with_next_step;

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
    memory: RememberedWithdrawals,
    /// The clusters whose records lack something.
    clusters: BTreeSet<Label>,
    withdrawals: Vec<Withdrawal>,
    /// A line for the user about each difference.
    descriptions: Vec<String>,
}

pub async fn run(host: &Host, command: Command) -> Result<()> {
    ensure!(
        host.port_config()?.is_some(),
        "this host has no Port. Run it on the host of the Port whose status asks for it"
    );
    let memory = host.port_memory()?;
    let session = host.admin_session()?;
    let differences = Differences::find(&session, memory, &command).await?;
    if differences.descriptions.is_empty() {
        say!("The store has every withdrawal that this host's Port knows of.");
        return Ok(());
    }
    say!("The store lacks:");
    for description in &differences.descriptions {
        say!("  {}", printable(description));
    }
    match command {
        Command::Reapply { dry_run: true } => return Ok(()),
        Command::Reapply { dry_run: false } => {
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
    async fn find(
        session: &Session,
        memory: RememberedWithdrawals,
        command: &Command,
    ) -> Result<Self> {
        let mirror = session.registry().mirror(memory).await?;
        let snapshot = mirror.snapshot();
        let mut found = Self {
            memory: mirror.memory().clone(),
            clusters: BTreeSet::new(),
            withdrawals: Vec::new(),
            descriptions: Vec::new(),
        };
        for lost in snapshot.lost {
            found.descriptions.push(lost.to_string());
            found.clusters.extend(lost.cluster_record().cloned());
            if let Lost::Withdrawal(row) = lost {
                found.withdrawals.push(row);
            }
        }
        // `reapply` also finishes a removal that was stopped. `accept` must not lift one.
        if matches!(command, Command::Reapply { .. }) {
            for row in snapshot.begun {
                found.descriptions.push(format!("the end of {}", row.what));
                found.withdrawals.push(row);
            }
        }
        Ok(found)
    }

    async fn accept(&self, session: &Session) -> Result<()> {
        let registry = session.registry();
        for name in &self.clusters {
            let accept =
                |record: &mut ClusterRecord| self.memory.accept(name, record, Timestamp::now());
            registry.update_cluster(name, accept).await?;
        }
        Ok(registry.set_stage(&self.withdrawals, Stage::Lifted).await?)
    }

    /// A step that fails does not keep the others from being done.
    async fn reapply(&self, host: &Host, session: &Session) -> Result<()> {
        let registry = session.registry();
        let mut faults = Vec::new();
        // Whoever has a stolen Port key can write the registry, so nothing else holds until that key is locked out.
        for row in &self.withdrawals {
            if let Withdrawn::Port { key, stolen: true } = row.what
                && let Err(fault) = ports::lock_out_thief(session, key).await
            {
                faults.push(fault);
            }
        }
        registry.set_stage(&self.withdrawals, Stage::Begun).await?;
        for name in &self.clusters {
            let correct = |record: &mut ClusterRecord| self.memory.correct(name, record);
            if let Err(fault) = registry.update_cluster(name, correct).await {
                faults.push(fault.into());
            }
        }
        for row in &self.withdrawals {
            if let Err(fault) = reapply_withdrawal(host, session, row).await {
                faults.push(fault);
            }
        }
        faults.extend(self.reapply_role_removals(session).await);

        let count = faults.len();
        for fault in faults {
            note!("{:#}", with_next_step(fault));
        }
        ensure!(
            count == 0,
            "{} failed. Mend that, and run the command again",
            counted(count, "step")
        );
        Ok(())
    }

    /// Takes workloads and paths out of their roles, one role at a time. Returns what failed.
    async fn reapply_role_removals(&self, session: &Session) -> Vec<anyhow::Error> {
        let mut faults = Vec::new();
        let mut leases = EndedLeases::default();
        let roles = BTreeSet::from_iter(self.withdrawals.iter().filter_map(|row| row.what.role()));
        for (cluster, role) in roles {
            let rows = removals_from(&self.withdrawals, cluster, role);
            if rows.is_empty() {
                continue;
            }
            let removal = RoleRemoval {
                session,
                cluster,
                role,
                wanted: Removal::default(),
                unfinished: rows,
            };
            match removal.run().await {
                Ok(removed) => leases.add(removed.leases),
                Err(fault) => faults.push(fault),
            }
        }
        if leases.revoked > 0 {
            say!("\nRevoked {}.", counted(leases.revoked, "lease"));
        }
        if let Err(fault) = leases.check_all_revoked() {
            faults.push(fault);
        }
        faults
    }
}

async fn reapply_withdrawal(host: &Host, session: &Session, row: &Withdrawal) -> Result<()> {
    let Session { store, token, .. } = session;
    let registry = session.registry();
    match &row.what {
        // `reapply_role_removals` does these.
        Withdrawn::Workload { .. } | Withdrawn::Path { .. } => {}
        Withdrawn::Port { key, stolen } => {
            ports::withdraw(host, session, *key, *stolen).await?;
        }
        Withdrawn::VolumeKey { id } => registry.destroy_volume_key(id).await?,
        Withdrawn::Relay { .. } => {
            registry
                .update_roster(|roster| row.what.remove_from(roster))
                .await?;
            registry
                .set_stage(std::slice::from_ref(row), Stage::Done)
                .await?;
        }
        Withdrawn::Demands {
            cluster,
            role,
            demands,
        } => {
            let restore = async || Ok(store.restore_demands(token, cluster, role, demands).await?);
            session.locked(restore).await?;
            registry
                .set_stage(std::slice::from_ref(row), Stage::Done)
                .await?;
        }
    }
    Ok(())
}
