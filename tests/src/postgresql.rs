//! A real PostgreSQL, and the settings of the store's database engine for it.

use std::net::SocketAddr;

use anyhow::Result;
use serde_json::{Value, json};

use crate::process::Daemon;
use crate::shell::Shell;

/// It refuses to run as root.
const AS_NOBODY: &str = "unshare --map-user=65534 --map-group=65534";

pub struct Postgresql {
    /// For `database/config/main`.
    pub connection: Value,
    pub url: String,
    shell: Shell,
    _daemon: Daemon,
}

impl Postgresql {
    /// In the shell's folder.
    pub fn start(shell: &Shell, address: SocketAddr) -> Result<Self> {
        let (host, port, password) = (
            address.ip(),
            address.port(),
            format!("admin-{:08x}", fastrand::u32(..)),
        );
        let shell = shell.with("PGPASSWORD", &password);
        shell.run(&format!(
            "echo $PGPASSWORD > password && {AS_NOBODY} initdb --no-sync -A scram-sha-256 -U admin --pwfile password data
            echo 'host all all all scram-sha-256' >> data/pg_hba.conf"
        ))?;
        let server = format!(
            "{AS_NOBODY} postgres -D data -F -h {host} -p {port} -c unix_socket_directories="
        );
        let daemon = shell.daemon_line("postgres", &server)?;
        daemon.wait_for_log("ready to accept connections", 1)?;
        let connection = json!({
            "plugin_name": "postgresql-database-plugin", "allowed_roles": "*", "username": "admin", "password": password,
            "connection_url": format!("postgresql://{{{{username}}}}:{{{{password}}}}@{address}/postgres?sslmode=disable"),
        });
        Ok(Self {
            connection,
            url: format!("postgresql://{address}/postgres"),
            shell,
            _daemon: daemon,
        })
    }

    /// For `database/roles/NAME`. Its leases last `seconds`, and can be renewed up to `maximum`.
    pub fn role(name: &str, seconds: u32, maximum: u32) -> Value {
        let create =
            r#"CREATE ROLE "{{name}}" LOGIN PASSWORD '{{password}}' VALID UNTIL '{{expiration}}'"#;
        let create = [
            create.into(),
            format!(r#"COMMENT ON ROLE "{{{{name}}}}" IS '{name}'"#),
        ];
        json!({ "db_name": "main", "creation_statements": create, "default_ttl": seconds, "max_ttl": maximum })
    }

    /// The users that the store has made for the role and not yet dropped.
    pub fn users_of(&self, role: &str) -> Result<Vec<String>> {
        let query = format!(
            "select rolname from pg_roles where shobj_description(oid, 'pg_authid') = '{role}'"
        );
        Ok(self.query(&query)?.lines().map(String::from).collect())
    }

    /// As the superuser.
    pub fn query(&self, statements: &str) -> Result<String> {
        self.shell.feed(
            &format!("psql -U admin -At -v ON_ERROR_STOP=1 {}", self.url),
            statements,
        )
    }
}
