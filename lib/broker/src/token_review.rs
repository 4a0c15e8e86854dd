//! Asks the API server which pod a token belongs to.

use cloudtaser_protocol::text::root_cause;
use cloudtaser_protocol::{Reason, Refusal, Secret};
use k8s_openapi::api::authentication::v1::{
    TokenReview, TokenReviewSpec, TokenReviewStatus, UserInfo,
};
use kube::api::PostParams;
use kube::{Api, Client};

/// The pod that a token is bound to.
#[derive(Debug, PartialEq)]
pub struct TokenOwner {
    pub namespace: String,
    pub service_account: String,
    pub pod: String,
    pub pod_uid: String,
}

pub async fn review_token(
    api: &Client,
    token: Option<&Secret>,
    audience: &str,
) -> Result<TokenOwner, Refusal> {
    let token = token.and_then(Secret::expose_text).unwrap_or_default();
    if token.is_empty() {
        return Err(Refusal::bad_pod_token("is missing"));
    }
    let request = TokenReview {
        spec: TokenReviewSpec {
            token: token.to_owned().into(),
            audiences: Some(vec![audience.into()]),
        },
        ..TokenReview::default()
    };
    let review = Api::<TokenReview>::all(api.clone())
        .create(&PostParams::default(), &request)
        .await
        .map_err(request_failed)?;
    read_review(review.status.unwrap_or_default(), audience)
}

fn read_review(status: TokenReviewStatus, wanted_audience: &str) -> Result<TokenOwner, Refusal> {
    if status.authenticated != Some(true) {
        return Err(refusal_from_error_text(&status.error.unwrap_or_default()));
    }
    // An authenticator that knows nothing of audiences says yes without naming one.
    let mut audiences = status.audiences.iter().flatten();
    if !audiences.any(|audience| audience == wanted_audience) {
        return Err(Refusal::bad_pod_token("has the wrong audience"));
    }
    let user = status.user.unwrap_or_default();
    bound_pod(&user).ok_or_else(|| Refusal::bad_pod_token("is not bound to a pod"))
}

fn bound_pod(user: &UserInfo) -> Option<TokenOwner> {
    let username = user.username.as_deref()?;
    let account = username.strip_prefix("system:serviceaccount:")?;
    let (namespace, service_account) = account.split_once(':')?;
    let extra = user.extra.as_ref()?;
    let pod = extra
        .get("authentication.kubernetes.io/pod-name")?
        .first()?;
    let pod_uid = extra.get("authentication.kubernetes.io/pod-uid")?.first()?;
    Some(TokenOwner {
        namespace: namespace.into(),
        service_account: service_account.into(),
        pod: pod.clone(),
        pod_uid: pod_uid.clone(),
    })
}

/// This is the one place where the broker matches another program's text: a TokenReview has no code for why it rejects
/// a token. Every branch refuses, so a reworded error can only change the explanation, and whether the wrapper retries.
///
/// The text is neither logged nor passed on, since an authenticator may quote the token in it.
fn refusal_from_error_text(error: &str) -> Refusal {
    let mentions_any = |phrases: &[&str]| phrases.iter().any(|phrase| error.contains(phrase));
    if mentions_any(&["expired"]) {
        Refusal::bad_pod_token("has expired")
    } else if mentions_any(&["audience"]) {
        Refusal::bad_pod_token("has the wrong audience")
    } else if mentions_any(&["invalidated", "not found", "does not match"]) {
        pod_gone()
    } else if mentions_any(&["not valid yet", "in the future"]) {
        api_server_unavailable("its clock is behind the one that issued the pod token")
    } else {
        Refusal::bad_pod_token("is not accepted by the API server")
    }
}

pub fn pod_gone() -> Refusal {
    Reason::PodGone.refuse(
        "the pod token belongs to a pod that has ended or was deleted, or to a deleted service account",
        "Start a new pod, which gets a token of its own.",
    )
}

pub fn request_failed(error: kube::Error) -> Refusal {
    let cause = match error {
        kube::Error::Api(status) => format!("HTTP {} {}", status.code, status.reason),
        // This error quotes the reply, and a review's reply repeats the token.
        kube::Error::SerdeError(_) => "its reply is unreadable".into(),
        other => root_cause(&other),
    };
    api_server_unavailable(&cause)
}

pub fn api_server_unavailable(cause: &str) -> Refusal {
    Reason::ApiServerUnavailable.refuse(
        format!("the broker cannot check the pod with the API server: {cause}"),
        "Check the API server, and that the operator may create TokenReviews and get pods.",
    )
}

#[cfg(test)]
mod tests {
    use cloudtaser_protocol::POD_TOKEN_AUDIENCE;
    use serde_json::{Value, from_value, json};

    use super::*;

    fn accepted_review() -> Value {
        json!({
            "authenticated": true,
            "audiences": [POD_TOKEN_AUDIENCE],
            "user": {
                "username": "system:serviceaccount:shop:web",
                "extra": {
                    "authentication.kubernetes.io/pod-name": ["web-1"],
                    "authentication.kubernetes.io/pod-uid": ["uid-1"],
                },
            },
        })
    }

    #[test]
    fn an_accepted_review_names_the_pod() {
        let expected = TokenOwner {
            namespace: "shop".into(),
            service_account: "web".into(),
            pod: "web-1".into(),
            pod_uid: "uid-1".into(),
        };
        let review = from_value(accepted_review()).unwrap();
        assert_eq!(read_review(review, POD_TOKEN_AUDIENCE), Ok(expected));
    }

    #[test]
    fn a_review_that_lacks_any_part_is_refused() {
        for part in [
            "/authenticated",
            "/audiences",
            "/user/username",
            "/user/extra",
        ] {
            let mut review = accepted_review();
            *review.pointer_mut(part).unwrap() = Value::Null;
            let refusal = read_review(from_value(review).unwrap(), POD_TOKEN_AUDIENCE).unwrap_err();
            assert_eq!(refusal.reason(), Reason::PodTokenInvalid, "{part}");
        }
    }

    #[test]
    fn a_rejection_is_explained_without_quoting_the_api_server() {
        for (error, reason, explanation) in [
            ("token has expired", Reason::PodTokenInvalid, "has expired"),
            (
                "audiences differ",
                Reason::PodTokenInvalid,
                "wrong audience",
            ),
            ("token has been invalidated", Reason::PodGone, "has ended"),
            (
                "token is not valid yet",
                Reason::ApiServerUnavailable,
                "clock",
            ),
            ("anything else", Reason::PodTokenInvalid, "not accepted"),
        ] {
            let refusal = refusal_from_error_text(&format!("{error}: MARKER"));
            assert_eq!(refusal.reason(), reason, "{error}");
            assert!(refusal.message.contains(explanation), "{error}");
            assert!(!refusal.to_string().contains("MARKER"));
        }
    }
}
