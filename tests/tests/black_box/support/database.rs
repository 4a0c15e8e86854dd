//! Apps with a lease from the store's database engine.

use cloudtaser_rig::free_address;
use cloudtaser_rig::postgresql::Postgresql;
use cloudtaser_rig::shell::Shell;
use serde_json::{Value, json};

use super::app::App;
use super::{Rig, unique};

pub struct Database(Postgresql);

impl Database {
    /// Mounted at `database/`.
    pub fn start(rig: &Rig) -> Self {
        let shell = Shell::new("database", &rig.folder.path().join("database")).unwrap();
        let server = Postgresql::start(&shell, free_address()).unwrap();
        rig.store
            .admin("POST", "sys/mounts/database", json!({ "type": "database" }))
            .unwrap();
        rig.store
            .admin("POST", "database/config/main", &server.connection)
            .unwrap();
        Self(server)
    }

    /// An app with a role of its own, whose leases last `seconds` and can be renewed up to `maximum`.
    pub fn app(&self, rig: &Rig, seconds: u32, maximum: u32) -> App {
        let name = unique("team");
        rig.store
            .admin(
                "POST",
                &format!("database/roles/{name}"),
                Postgresql::role(&name, seconds, maximum),
            )
            .unwrap();
        let path = format!("database/creds/{name}");
        rig.eu.grant(&format!("prod {name}/web {path}")).unwrap();
        let mut app = App::new(&rig.operator, &format!("{name}/web"), &path);
        app.settings.push(("DATABASE".into(), self.0.url.clone()));
        app
    }

    pub fn users_of(&self, app: &App) -> Vec<String> {
        self.0.users_of(&app.pod.namespace).unwrap()
    }
}

/// When the store last renewed the app's one lease.
pub fn renewed_at(rig: &Rig, app: &App) -> Value {
    let listed = rig
        .store
        .admin(
            "GET",
            &format!("sys/leases/lookup/{}/?list=true", app.paths),
            "",
        )
        .unwrap();
    let id = format!(
        "{}/{}",
        app.paths,
        listed["data"]["keys"][0].as_str().unwrap()
    );
    rig.store
        .admin("PUT", "sys/leases/lookup", json!({ "lease_id": id }))
        .unwrap()["data"]["last_renewal"]
        .take()
}
