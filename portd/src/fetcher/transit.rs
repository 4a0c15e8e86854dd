//! Makes or unwraps a data key with a workload's tokens.

use cloudtaser_delivery::Login;
use cloudtaser_protocol::transit::{
    MAX_CONTEXT_BYTES, S3_CONTEXT_PREFIX, TransitKey, is_wrapped_key, version_of,
};
use cloudtaser_protocol::wire::key_request::Operation;
use cloudtaser_protocol::wire::{KeyReply, KeyRequest};
use cloudtaser_protocol::{Reason, Refusal};
use cloudtaser_store::{PathKind, Store, StoreError, Token};

use crate::store_fault;

pub fn key_of(request: &KeyRequest) -> Result<TransitKey, Refusal> {
    let is_well_formed = match Operation::try_from(request.operation) {
        Ok(Operation::Check) => true,
        Ok(Operation::NewDataKey) => request.context.starts_with(S3_CONTEXT_PREFIX),
        Ok(Operation::Unwrap) => {
            request.context.starts_with(S3_CONTEXT_PREFIX) && is_wrapped_key(&request.wrapped_key)
        }
        Err(_) => false,
    };
    if !is_well_formed || request.context.len() > MAX_CONTEXT_BYTES {
        return Err(Reason::Malformed.refuse("the request for a data key is malformed", ""));
    }
    request
        .path
        .parse()
        .map_err(|error| Reason::PathInvalid.refuse(error, ""))
}

/// Asks with the first login that the store does not deny, and returns that too. Returns nothing if it denies them all.
pub async fn ask<'a>(
    store: &Store,
    logins: &'a [Login],
    key: &TransitKey,
    request: &KeyRequest,
) -> Result<Option<(KeyReply, &'a Login)>, Refusal> {
    for login in logins
        .iter()
        .filter(|login| login.paths.contains(key.path()))
    {
        match ask_as(store, &login.token, key, request).await {
            Ok(answer) => return answer.map(|reply| Some((reply, login))),
            // A standby also denies a token that it has not heard of yet.
            Err(StoreError::Denied) => {
                if !store
                    .knows_token(&login.token)
                    .await
                    .map_err(store_fault::of_request)?
                {
                    return Err(store_fault::of_request(StoreError::Unavailable(403)));
                }
            }
            Err(StoreError::Rejected { .. }) => {
                return Err(Reason::KeyUnusable.refuse(
                    format!("{key} does not unwrap this data key"),
                    "Either that was altered, or the key was made anew.",
                ));
            }
            Err(error) => return Err(store_fault::of_request(error)),
        }
    }
    Ok(None)
}

async fn ask_as(
    store: &Store,
    token: &Token,
    key: &TransitKey,
    request: &KeyRequest,
) -> Result<Result<KeyReply, Refusal>, StoreError> {
    let unusable = |cause: &str, next_step: &str| {
        Ok(Err(
            Reason::KeyUnusable.refuse(format!("{key} {cause}"), next_step)
        ))
    };
    let path = key.path().as_str();
    if !matches!(
        store.mount_of(token, path).await?.kind_of(path),
        Ok(PathKind::TransitKey)
    ) {
        return unusable("is in no Transit engine", "Check it with: bao secrets list");
    }
    let Some(settings) = store.transit_key(token, key).await? else {
        return unusable(
            "does not exist",
            "If nothing was encrypted under it, `source grant` with this very path makes it.",
        );
    };
    if !settings.can_wrap_data_keys() {
        return unusable(
            "is no symmetric key with derived=true",
            "Have `source grant` make one of another name.",
        );
    }
    let mut reply = KeyReply {
        latest_version: settings.latest_version,
        oldest_version: settings.min_decryption_version,
        ..KeyReply::default()
    };
    let wrapped = match request.operation() {
        Operation::Check => return Ok(Ok(reply)),
        Operation::NewDataKey => None,
        Operation::Unwrap => Some(request.wrapped_key.as_str()),
    };
    if let Some(version) = wrapped.and_then(version_of)
        && version < reply.oldest_version
    {
        return unusable(
            &format!("no longer unwraps data keys of its version {version}"),
            "Lower its min_decryption_version, and run the proxy's `rekey` or `source volumes rewrap`.",
        );
    }
    let data_key = store
        .data_key(token, key, &request.context, wrapped)
        .await?;
    reply.data_key = Some(data_key.key);
    reply.wrapped_key = data_key.wrapped;
    Ok(Ok(reply))
}
