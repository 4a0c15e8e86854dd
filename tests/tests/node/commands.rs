//! The app runs with the argv and environment that it would have had, and its secrets.

use cloudtaser_rig::lab::registries::{OPEN, busybox, push};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn all_sixteen_combinations_run_what_the_runtime_would_have() {
    let team = team!();
    let words = |on: bool, label: &str| {
        on.then(|| {
            json!([
                "/bin/echo",
                format!("{label} $(NAME) $$(NAME) $$ $(UNSET) $"),
                ""
            ])
        })
    };
    let mut containers = Vec::new();
    for of_image in 0..4 {
        let image = format!("{OPEN}/{}/combination:{of_image}", team.namespace);
        let config = json!({ "Entrypoint": words(of_image & 1 > 0, "entrypoint"), "Cmd": words(of_image & 2 > 0, "cmd") });
        push(&team, &[busybox(config).unwrap()], &image).unwrap();
        for of_pod in 0..4 {
            let (command, args) = (
                words(of_pod & 1 > 0, "command"),
                words(of_pod & 2 > 0, "args"),
            );
            let env = [json!({ "name": "NAME", "value": "expanded" })];
            containers.push(json!({ "name": format!("c{of_image}{of_pod}"), "image": image, "command": command, "args": args, "env": env }));
        }
    }
    let nothing_to_run = team.pod_of(json!([containers.remove(0)]));
    team.create(&merged(
        nothing_to_run,
        json!({ "metadata": { "name": "empty" } }),
    ));
    assert_has!(team.why("empty", "neither ENTRYPOINT nor CMD"), "`command`");

    let injected = team.pod_of(containers.clone().into());
    let bare = merged(
        injected.clone(),
        json!({ "metadata": { "name": "bare", "annotations": null } }),
    );
    let names = [team.complete(&injected), team.complete(&bare)];
    for container in containers
        .iter()
        .map(|container| container["name"].as_str().unwrap())
    {
        let [injected, bare] = names.each_ref().map(|pod| team.output(pod, container));
        assert_eq!(injected, bare, "{container}");
        assert_has!(bare, "$(UNSET)");
    }
    let admitted = team.get(&format!("pod {}", names[0]));
    assert!(
        admitted["spec"]["containers"]
            .as_array()
            .unwrap()
            .iter()
            .all(|container| container["command"] == json!(["/cloudtaser/wrapper"]))
    );
}

#[test]
fn references_to_secrets_in_env_are_expanded_exactly_once() {
    let team = team!();
    let path = team.put("tricky", json!({ "DB_PW": "p$(HOST)$$w" }));
    team.kubectl("create configmap plain --from-literal 'text=$(DB_PW)$$'");
    let from_map = json!({ "name": "FROM_MAP", "valueFrom": { "configMapKeyRef": { "name": "plain", "key": "text" } } });
    let mut env: Vec<Value> = vec![from_map];
    let cases = [
        ("HOST", "h", "h"),
        ("DB_PW", "placeholder", "p$(HOST)$$w"),
        ("URL", "pg://u:$(DB_PW)@$(HOST)", "pg://u:p$(HOST)$$w@h"),
        ("CHAINED", "[$(URL)]", "[pg://u:p$(HOST)$$w@h]"),
        ("ESCAPED", "$$(DB_PW)", "$(DB_PW)"),
        (
            "MIXED",
            "$$(DB_PW) $(DB_PW) $(FROM_MAP) $(LATER) $(PATH) $(",
            "$(DB_PW) p$(HOST)$$w $(DB_PW)$$ $(LATER) $(PATH) $(",
        ),
        ("LATER", "l", "l"),
    ];
    env.extend([
        json!({ "name": "LATER_TWICE", "value": "$(DB_PW)" }),
        json!({ "name": "LATER_TWICE", "value": "plain" }),
    ]);
    env.extend(cases.map(|(name, value, _)| json!({ "name": name, "value": value })));
    let container =
        |name: &str| merged(script(name, ""), json!({ "command": ["env"], "env": env }));
    let annotations = json!({ PATHS: path, format!("{ENV_MAP}.mapped"): "DB_PW=DB_PW" });
    let spec = json!({ "containers": [container("mapped"), container("unmapped")] });
    let pod = team
        .complete(&team.pod(json!({ "metadata": { "annotations": annotations }, "spec": spec })));
    for container in ["mapped", "unmapped"] {
        let printed = format!("\n{}", team.output(&pod, container));
        for (name, _, value) in cases
            .into_iter()
            .chain([("FROM_MAP", "", "$(DB_PW)$$"), ("LATER_TWICE", "", "plain")])
        {
            assert_has!(printed, format!("\n{name}={value}\n"));
        }
        assert!(!printed.contains("CLOUDTASER"), "{printed}");
    }
}

#[test]
fn a_reference_to_a_secret_in_args_is_refused_at_admission_or_by_the_wrapper() {
    let team = team!();
    let pod = |argument: &str, env_map: &str| {
        let extra = json!({ "command": ["echo"], "args": [argument], "env": [{ "name": "URL", "value": "u:$(PW)" }] });
        team.pod(json!({ "metadata": { "annotations": { ENV_MAP: env_map } }, "spec": { "containers": [merged(script("app", ""), extra)] } }))
    };
    for name in ["PW", "URL"] {
        let (argument, message) = (
            format!("--password=$({name})"),
            format!("refers to $({name}), which holds a secret"),
        );
        assert_has!(team.refusal(&pod(&argument, "PW=PW")), message);
        assert_has!(
            team.refusal(&workload("Deployment", &pod(&argument, "PW=PW"))),
            message
        );
        let unmapped = pod(&argument, "");
        team.create(&unmapped);
        let log = team.wait_for_log(
            &format!("{} -c app", unmapped["metadata"]["name"].as_str().unwrap()),
            &message,
        );
        assert!(!log.contains("--password"));
    }
    let harmless = team.complete(&pod("$$(PW) $(date)", ""));
    assert_eq!(team.output(&harmless, "app"), "$(PW) $(date)\n");
}
