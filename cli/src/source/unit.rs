//! What systemd says about a unit, asked over D-Bus, which needs no privilege.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use zbus::{Connection, ObjectPath, Proxy};

const SYSTEMD: &str = "org.freedesktop.systemd1";
const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Serialize)]
pub struct Unit {
    pub name: String,
    pub active_state: String,
    pub sub_state: String,
    /// Such as `enabled`.
    pub unit_file_state: String,
    pub main_pid: u32,
    /// By systemd, since the last start by hand.
    pub restarts: u32,
}

impl Unit {
    pub async fn ask(name: String) -> Result<Self> {
        let answer = tokio::time::timeout(DEADLINE, Self::read(name))
            .await
            .map_err(Into::into)
            .flatten();
        answer.context("cannot ask systemd over D-Bus")
    }

    async fn read(name: String) -> Result<Self> {
        let bus = Connection::system().await?;
        let manager = Proxy::new(
            &bus,
            SYSTEMD,
            "/org/freedesktop/systemd1",
            format!("{SYSTEMD}.Manager"),
        )
        .await?;
        let reply = manager.call_method("LoadUnit", &name).await?.body();
        let path: ObjectPath<'_> = reply.deserialize()?;
        let unit = Proxy::new(&bus, SYSTEMD, &path, format!("{SYSTEMD}.Unit")).await?;
        let service = Proxy::new(&bus, SYSTEMD, &path, format!("{SYSTEMD}.Service")).await?;
        Ok(Self {
            name,
            active_state: unit.get_property("ActiveState").await?,
            sub_state: unit.get_property("SubState").await?,
            unit_file_state: unit.get_property("UnitFileState").await?,
            main_pid: service.get_property("MainPID").await?,
            restarts: service.get_property("NRestarts").await?,
        })
    }
}
