"""How often agent frameworks, at their default settings, finish a loop with one tool.

    pip install openai-agents 'pydantic-ai-slim[openai]' langchain langchain-openai
    python benchmarks/tool_loop.py http://127.0.0.1:8000/v1 [--tasks 10] [--frameworks langchain]

A task passes if the tool ran, and the answer has a fact that only the tool's result gave.
"""

import argparse
import asyncio
import functools
import os

MAX_REQUESTS = 4


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return "17 degrees and foggy"


def stock_price(ticker: str) -> float:
    """Get the latest price of a stock, in dollars."""
    return 83.25


def order_status(order_id: int) -> dict:
    """Look up where an order is."""
    return {"status": "shipped", "carrier": "Falcon Post"}


def find_extension(name: str) -> str:
    """Find a colleague's telephone extension."""
    return "4471"


def read_file(path: str) -> str:
    """Read a text file."""
    return "host = localhost\nport = 6543\n"


def convert_currency(amount: float, source: str, target: str) -> str:
    """Convert an amount from one currency to another at today's rate."""
    return f"212 {target}"


def count_stock(product: str) -> int:
    """Count the units of a product in the warehouse."""
    return 368


def next_train(origin: str, destination: str) -> dict:
    """Find the next train between two stations."""
    return {"departs": "9:42", "platform": 6}


def create_ticket(title: str) -> str:
    """Create a support ticket and return its number."""
    return "Created ticket 5902."


def list_members(team: str) -> list[str]:
    """List the members of a team."""
    return ["Ingrid", "Tomasz"]


TASKS = [
    (get_weather, "What is the weather in Lisbon?", "17"),
    (stock_price, "What is the price of ACME stock?", "83.25"),
    (order_status, "Which carrier has my order 1182?", "Falcon"),
    (find_extension, "What is Maria's extension?", "4471"),
    (read_file, "Which port is set in server.ini?", "6543"),
    (convert_currency, "Convert 200 EUR to USD.", "212"),
    (count_stock, "How many blue mugs are in the warehouse?", "368"),
    (next_train, "When is the next train from Bern to Basel?", "9:42"),
    (create_ticket, "Open a ticket about the broken printer and tell me its number.", "5902"),
    (list_members, "Who is on the design team?", "Tomasz"),
]


async def openai_agents(tool, question):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Assistant", tools=[function_tool(tool)])
    return (await Runner.run(agent, question, max_turns=MAX_REQUESTS)).final_output


async def pydantic_ai(tool, question):
    from pydantic_ai import Agent, UsageLimits

    agent = Agent("openai-chat:any", tools=[tool])
    return (await agent.run(question, usage_limits=UsageLimits(request_limit=MAX_REQUESTS))).output


async def langchain(tool, question):
    from langchain.agents import create_agent

    state = await create_agent("openai:any", [tool]).ainvoke(
        {"messages": [("user", question)]}, {"recursion_limit": 2 * MAX_REQUESTS}
    )
    return state["messages"][-1].text


FRAMEWORKS = {run.__name__: run for run in (openai_agents, pydantic_ai, langchain)}


async def attempt(framework, tool, question, fact):
    calls = []

    @functools.wraps(tool)
    def recorded(*arguments, **named):
        calls.append([*arguments, *named.values()])
        return tool(*arguments, **named)

    try:
        answer = await FRAMEWORKS[framework](recorded, question)
    except Exception as error:
        answer, fact = repr(error), None
    passed = bool(calls and fact and fact in answer)
    print(f"{'pass' if passed else 'FAIL'} {framework} {calls} {answer[:150]!r}", flush=True)
    return passed


async def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url")
    parser.add_argument("--tasks", type=int, default=len(TASKS))
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    options = parser.parse_args()
    os.environ.update(OPENAI_BASE_URL=options.url, OPENAI_API_BASE=options.url)
    os.environ.update(OPENAI_API_KEY="unused", OPENAI_AGENTS_DISABLE_TRACING="1")
    os.environ.update(LANGSMITH_TRACING="false")
    for framework in options.frameworks:
        tasks = TASKS[: options.tasks]
        results = await asyncio.gather(*(attempt(framework, *task) for task in tasks))
        print(f"{framework}: {sum(results)} of {len(results)}", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
