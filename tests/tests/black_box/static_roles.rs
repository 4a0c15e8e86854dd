//! A database's static roles, with a real PostgreSQL.

use serde_json::json;

use crate::modes::{Mode, Served};
use crate::support::database::Database;
use crate::support::unique;

const LOG_IN: &str = r#"echo "$(PGUSER=$username PGPASSWORD=$password psql -Atc 'select session_user' "$DATABASE" 2>&1) $password"
    exec sleep inf"#;

#[test]
fn the_app_follows_a_manual_and_a_scheduled_rotation_and_nothing_else() {
    Mode::in_each(|mode| {
        let rig = mode.rig();
        let database = Database::start_at(rig, &unique("database"));
        let mut app = mode.app();
        let path = database.static_role(rig, &mut app, 3600);
        let beside = format!("secret/data/{}/beside", app.pod.namespace);
        rig.store.put(&beside, json!({ "A": "same" })).unwrap();
        mode.grant(&app, &format!("{path} {beside}"));
        app.settings
            .push(("CLOUDTASER_LOG_LEVEL".into(), "debug".into()));
        let app = app
            .with("SECRET_PATHS", &format!("{path},{beside}"))
            .with("ROTATION", "restart");
        let mut running = app.script(LOG_IN);
        let first = running.next_line();
        assert!(first.starts_with("static-"), "{first}");

        // By now the role's `ttl` has counted down.
        rig.store.put(&beside, json!({ "A": "same" })).unwrap();
        assert_has!(running.logs("paths were read again"), "changed=0");

        rig.store
            .admin(
                "POST",
                &path.replace("static-creds", "rotate-role"),
                json!({}),
            )
            .unwrap();
        let second = running.next_line();
        assert!(second.starts_with("static-") && second != first, "{second}");

        let user = path.rsplit('/').next().unwrap();
        let role = json!({ "db_name": "main", "username": user, "rotation_period": 10 });
        rig.store
            .admin("POST", &path.replace("static-creds", "static-roles"), role)
            .unwrap();
        // The new period is a change by itself.
        let mut lines = std::iter::repeat_with(|| running.next_line()).take(5);
        assert!(lines.any(|line| line.starts_with("static-") && line != second));
        running.stop();
    });
}

#[test]
fn a_template_follows_a_role_that_is_its_only_path() {
    Mode::in_each(|mode| {
        let rig = mode.rig();
        let database = Database::start_at(rig, &unique("database"));
        let mut app = mode.app();
        let path = database.static_role(rig, &mut app, 3600);
        mode.grant(&app, &path);
        let template = format!("{{{{ (secret \"{path}\").Data.password }}}}");
        let keys = json!({ "pw": { "template": template } });
        let served = Served::new(&app, json!({ "keys": keys, "rotation": "signal" }));
        let mut running = served.stay();
        let first = served.text("pw");

        let rotation = path.replace("static-creds", "rotate-role");
        rig.store.admin("POST", &rotation, json!({})).unwrap();
        running.prints("signalled");
        assert_ne!(served.text("pw"), first);
        running.stop();
    });
}
