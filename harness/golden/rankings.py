"""The built-in queries for a reranker. Each has texts that answer it, nearly answer it, and only share its words."""

from collections.abc import Iterator

QUERIES = {
    "How long should I boil an egg?": (
        "An egg is soft after six minutes in boiling water, and hard after ten.",
        "Potatoes have to boil for about twenty minutes.",
        "Eggs keep for three weeks in a refrigerator.",
        "A hen lays an egg almost every day.",
    ),
    "Why does the sea have tides?": (
        "The pull of the moon raises the water on two sides of the earth.",
        "The tide comes in twice a day on this coast.",
        "Waves at sea are made by the wind.",
        "The sea is salty because rivers carry minerals into it.",
    ),
    "reset a forgotten password": (
        "Choose 'Forgot password' on the login page, and follow the link in the email.",
        "You can change your password under Settings, once you have logged in.",
        "Hold the button for ten seconds to reset the router.",
        "A good password has at least twelve characters.",
    ),
    "When does the night train to Vienna leave?": (
        "The sleeper for Vienna departs at 21:40 from platform 7.",
        "The night train from Vienna arrives at 8:15.",
        "Day trains leave for Vienna every two hours.",
        "Vienna is lovely at night.",
    ),
    "symptoms of a lack of iron": (
        "People with too little iron are often tired, pale and short of breath.",
        "Lentils and red meat are rich in iron.",
        "A lack of vitamin D weakens the bones.",
        "Iron rusts in damp air.",
    ),
    "sort a list in Python": (
        "Call sorted(values) for a new list, or values.sort() to sort it in place.",
        "In Java, Collections.sort orders a list.",
        "A Python list grows when you call append.",
        "The python is a sort of snake that has no venom.",
    ),
}


def pairs() -> Iterator[tuple[str, dict[str, str]]]:
    """Each under the name of its entry."""
    for query_number, (query, texts) in enumerate(QUERIES.items(), 1):
        for number, text in enumerate(texts, 1):
            yield f"query {query_number}, text {number}", {"text": query, "text_pair": text}
