"""aider. A `.env` outranks variables, flags outrank both, and a model's `extra_params` all."""

from .run import Run, Setup


def set_up(run: Run) -> Setup:
    server = run.server
    model, url = f"openai/{server.model}", f"{server.url}/v1"
    limits = {"max_input_tokens": server.context, "max_output_tokens": run.max_output}
    metadata = {model: limits | {"litellm_provider": "openai", "mode": "chat"}}
    # The entry of this name goes into every request, for whichever model, and is applied last.
    route = {
        **dict.fromkeys(["api_base", "base_url"], url),
        "api_key": server.key,
        "custom_llm_provider": "openai",
        "fallbacks": None,
    }
    settings = [{"name": "aider/extra_params", "extra_params": route}]
    variables = {
        "OPENAI_BASE_URL": url,
        "USE_LITELLM_PROXY": "False",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or it is fetched from GitHub
        **run.past_proxies,
    }
    arguments = [
        *(f"--{role}={model}" for role in ("model", "weak-model", "editor-model")),
        f"--alias=quickset:{model}",  # it displaces other aliases, which could rename our model
        f"--openai-api-base={url}",
        *(f"--set-env={name}={value}" for name, value in variables.items()),
        f"--model-settings-file={run.write('settings.json', settings)}",
        f"--model-metadata-file={run.write('metadata.json', metadata)}",
        "--verify-ssl",  # or its HTTP client is made, with any proxy, before --set-env counts
        "--no-analytics",
        "--no-check-update",
        "--no-show-release-notes",
        "--no-show-model-warnings",
    ]
    environment = run.environment({"AIDER_OPENAI_API_KEY": server.key}, "GITHUB_COPILOT_TOKEN")
    return Setup([*arguments, *run.arguments], environment)
