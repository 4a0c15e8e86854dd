//! Apps with a lease from the store's database engine.

use cloudtaser_rig::free_address;
use cloudtaser_rig::postgresql::Postgresql;
use cloudtaser_rig::shell::Shell;
use cloudtaser_rig::wire::Wire;
use serde_json::{Value, json};

use super::app::App;
use super::{Rig, unique};

pub struct Database {
    server: Postgresql,
    mount: String,
    /// The store reaches it through this.
    pub wire: Wire,
}

impl Database {
    /// Mounted at `database/`.
    pub fn start(rig: &Rig) -> Self {
        Self::start_at(rig, "database")
    }

    pub fn start_at(rig: &Rig, mount: &str) -> Self {
        let (namespace, name) = mount.split_at(mount.rfind('/').map_or(0, |slash| slash + 1));
        let shell = Shell::new("database", &rig.folder.path().join(name)).unwrap();
        let address = free_address();
        let server = Postgresql::start(&shell, address).unwrap();
        let wire = Wire::to(&[address]).unwrap();
        let connection = server
            .connection
            .to_string()
            .replace(&address.to_string(), &wire.address.to_string());
        rig.store
            .admin(
                "POST",
                &format!("{namespace}sys/mounts/{name}"),
                json!({ "type": "database" }),
            )
            .unwrap();
        rig.store
            .admin("POST", &format!("{mount}/config/main"), connection)
            .unwrap();
        Self {
            server,
            mount: mount.into(),
            wire,
        }
    }

    /// Changes the role behind an app's path.
    pub fn change_role(&self, rig: &Rig, app: &App, fields: Value) {
        rig.store
            .admin("POST", &app.paths.replace("/creds/", "/roles/"), fields)
            .unwrap();
    }

    /// An app with a role of its own, whose leases last `seconds` and can be renewed up to `maximum`.
    pub fn app(&self, rig: &Rig, seconds: u32, maximum: u32) -> App {
        let name = unique("team");
        rig.store
            .admin(
                "POST",
                &format!("{}/roles/{name}", self.mount),
                Postgresql::role(&name, seconds, maximum),
            )
            .unwrap();
        let path = format!("{}/creds/{name}", self.mount);
        rig.eu.grant(&format!("prod {name}/web {path}")).unwrap();
        let mut app = App::new(&rig.operator, &format!("{name}/web"), &path);
        app.settings
            .push(("DATABASE".into(), self.server.url.clone()));
        app
    }

    /// Returns the path of a new user whose password the store changes. The app gets the database's address.
    pub fn static_role(&self, rig: &Rig, app: &mut App, seconds: u32) -> String {
        let name = unique("static");
        self.server
            .query(&format!(r#"CREATE ROLE "{name}" LOGIN"#))
            .unwrap();
        let role = json!({ "db_name": "main", "username": name, "rotation_period": seconds });
        rig.store
            .admin("POST", &format!("{}/static-roles/{name}", self.mount), role)
            .unwrap();
        app.settings
            .push(("DATABASE".into(), self.server.url.clone()));
        format!("{}/static-creds/{name}", self.mount)
    }

    pub fn users_of(&self, app: &App) -> Vec<String> {
        self.server.users_of(&app.pod.namespace).unwrap()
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
