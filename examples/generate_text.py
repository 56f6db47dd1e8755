"""Streams a language model's answer to a question.

./dev exec python examples/generate_text.py "Why does pumice float?"
"""

import argparse

import pumice.text


def main() -> None:
    parser = argparse.ArgumentParser(description="Streams a language model's answer to a question.")
    parser.add_argument("question")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a path, or a name on the Hub")
    parser.add_argument("--device", help="a device URI; by default the best GPU, or else the CPU")
    parser.add_argument("--max-tokens", type=int, default=200)
    arguments = parser.parse_args()

    llm = pumice.text.load(arguments.model, arguments.device)
    for text in llm.stream([{"role": "user", "content": arguments.question}], max_tokens=arguments.max_tokens):
        print(text, end="", flush=True)
    print()


if __name__ == "__main__":
    main()
