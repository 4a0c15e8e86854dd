//! The manual's role and policy, made by OpenTofu with the Vault provider.

use cloudtaser_rig::manual::blocks;

use crate::support::Rig;
use crate::support::app::App;

#[test]
#[ignore = "needs --full"]
fn the_manuals_objects_give_what_a_grant_gives() {
    let rig = Rig::new();
    let example = blocks("guides/grants-as-code.md", Some("With Terraform"), "hcl")
        .unwrap()
        .concat();
    let folder = &rig.eu.admin.folder;
    std::fs::write(folder.join("main.tf"), example.replace("prod-us", "prod")).unwrap();
    let [granted, other] = ["secret/data/shop/db", "secret/data/shop/other"].map(|path| {
        rig.store.put(path, r#"{"PW":"plain"}"#).unwrap();
        App::new(&rig.operator, "shop/web", path)
    });
    granted.refused();

    // The provider is the installed one, and nothing is downloaded.
    let tofu = r#"set -e; export VAULT_ADDR=$BAO_ADDR VAULT_CACERT=$BAO_CACERT VAULT_TOKEN=$BAO_TOKEN
        plugin=.plugins/registry.opentofu.org/hashicorp/vault/5.9.0/linux_amd64 && mkdir -p $plugin
        ln -s "$(find "$(dirname "$(command -v tofu)")/.." -name 'terraform-provider-vault*' -type f -executable | head -n 1)" $plugin/terraform-provider-vault
        tofu init -plugin-dir .plugins && tofu apply -auto-approve && tofu plan -detailed-exitcode"#;
    rig.eu.admin.run(tofu).unwrap();
    granted.is_served();
    other.refused();
    App::new(&rig.operator, "shop/api", &granted.paths)
        .with("ROLE", "shop.web")
        .refused();

    let by_terraform = rig.source("grants export");
    rig.source("grants remove prod shop/web");
    granted.refused();
    rig.source("grant prod shop/web secret/data/shop/db");
    assert_eq!(rig.source("grants export"), by_terraform);
}
