"""How well and how fast games are learnt."""
